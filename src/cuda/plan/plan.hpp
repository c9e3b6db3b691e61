// Which kernel runs a call, and how it shares out the work: a pure function of the problem and the GPU.
#pragma once

#include <array>
#include <cstdint>

#include "core/routing.hpp"
#include "cuda/layout/layout.hpp"
#include "cuda/plan/gemm_plan.hpp"
#include "cuda/plan/gemv_plan.hpp"
#include "cuda/plan/gpu.hpp"

namespace nybble::impl::cuda {

// How x reaches shared memory.
enum class XAccess {
  copied,
  gathered_as_it_lies,  // element by element, because this view is not aligned for copies
  gathered,             // the same for any view, because of its type, K or a column map
};

// A table that bf16 must round is too coarse for f32 x. A second launch then adds the remainders to y.
constexpr bool needs_remainders(const Layout& layout, DType x_type) {
  return layout.rounds_table && x_type == DType::f32;
}

struct Problem {
  Layout layout;
  int64_t m;
  DType x_type;
  XAccess x_access;
  bool batch_invariant;
  int scratch_tokens;         // how many rows of x the scratch can hold
  bool exact_y = false;       // f32, with no gate
  int experts = 0;            // if it is routed. Then `m` counts pairs, and x is copied from their sorted rows
  int tokens = 0;             // of a routed one: no expert has more rows, unless a token chooses it twice
  int x_rows = 0;             // of a routed one: likely its tokens if it has a gate, and otherwise its pairs
  bool is_sorted = false;     // by expert, as all routed products are but a lone token's
  bool holds_slices = false;  // the scratch also has room for the sums of a split-K
  bool may_round_x = false;   // to FP8
  bool skewed = false;        // to be modelled as if its nth most popular expert got 1/n as many rows as the first

  // Over the weights, with so many rows in each. For a routed product these two are expectations.
  int64_t passes(int rows) const;
  double matrices_read() const;

  bool operator==(const Problem&) const = default;
};

// Which of the two tensor-core kernels. The fallback has none.
enum class Method { none, gemv, gemm };

struct Plan {
  Arch arch;
  int64_t launch_tokens;  // a larger M takes several launches
  Method method = Method::none;
  GemvPlan gemv = {};
  GemmPlan gemm = {};

  int batch_tokens() const;
  bool rounds_x() const { return gemm.fp8 != 0; }
  bool prepares_x() const { return (method == Method::gemm ? gemm.prepare_x : gemv.prepare_x) != 0; }
  bool reduces_in_scratch() const { return gemv.in_scratch || gemm.reduction == Reduction::scratch; }
  bool uses_scratch() const { return rounds_x() || prepares_x() || reduces_in_scratch(); }
};

inline constexpr int fallback_pass_tokens = 8;

// More rows of a dense product are rounded to FP8 in micro-batches, which bounds the scratch.
inline constexpr int64_t max_rounded_tokens = 8192;

// Scratch holds x, prepared or rounded, and then, where there are no clusters, the sums of a split-K. Both are aligned
// within it.
size_t x_scratch_bytes(const Layout& layout, int64_t max_m, Activations activations);
size_t scratch_bytes(const Layout& layout, int64_t max_m, Arch arch, Activations activations);

// For both, the options must ask for FP8 only where the GPU has it. A caller's E4M3 x is planned as if it were bf16.
Problem make_problem(const View& x, const Weights& w, const Epilogue& epilogue, const MatmulOptions& options,
                     Arch arch);
Problem make_routed_problem(const RoutedProduct& product, int64_t tokens, int64_t choices, DType x_type,
                            const MatmulOptions& options);

// Whether the tensor-core kernels can copy x as it lies.
bool is_copyable(const View& x, const Weights& w);

Plan make_plan(const Problem& problem, const Gpu& gpu);

// Keeps the architecture of `fixed`, its method if it has one, and its settings that are not 0.
Plan make_plan(const Problem& problem, Gpu gpu, const Plan& fixed);

// The same as make_plan, which takes longer than a launch, but from the plans that this thread has made lately.
Plan recall_plan(const Problem& problem, const Gpu& gpu);

}  // namespace nybble::impl::cuda
