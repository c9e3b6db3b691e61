#include "cuda/plan/plan.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <optional>

#include "core/error.hpp"
#include "core/packed.hpp"
#include "cuda/plan/gemm_model.hpp"
#include "cuda/plan/gemm_planner.hpp"
#include "cuda/plan/gemv_model.hpp"
#include "cuda/plan/gemv_planner.hpp"
#include "cuda/plan/model.hpp"

namespace nybble::impl::cuda {
namespace {

// The limit of a grid's second dimension.
constexpr int64_t max_passes = 65535;

// Enough to fill a GPU, and twice as many for 16-bit x. More rows are prepared in micro-batches, so that the scratch
// stays small.
constexpr int64_t max_prepared_f32_tokens = 512;

// Tensor cores truncate as they add. Over a K beyond this, one running sum would drift by as much as f16 rounds.
constexpr int max_gemm_columns = 1 << 17;

// TMA and cp.async need rows that are aligned, in order, and do not overlap.
bool can_copy(const View& x) {
  constexpr int64_t max_stride = int64_t{1} << 38;
  return reinterpret_cast<intptr_t>(x.data) % copy_bytes == 0 &&
         (x.rows == 1 ||
          (x.row_stride * 2 % copy_bytes == 0 && x.row_stride >= x.columns && x.row_stride < max_stride));
}

bool must_gather(const View& x, const Weights& w) {
  return x.dtype == DType::f32 || w.column_map != nullptr || x.columns * 2 % copy_bytes != 0;
}

bool is_exact(const Epilogue& epilogue) { return epilogue.y.dtype == DType::f32 && !epilogue.gate.exists(); }

// No file has nibbles with subscales and integer zero points. A 16-bit y or a gate cannot come between two launches.
bool suits_tensor_cores(const Problem& problem) {
  const Layout& layout = problem.layout;
  return !(layout.family == Family::zero_point && layout.has_subscales && layout.code_bits == 4) &&
         (problem.exact_y || !needs_remainders(layout, problem.x_type));
}

// The method that the promises call for, if they leave no choice. The GEMM rounds weights, which is allowed only beyond
// one pass of the GEMV.
Method promised_method(const Problem& problem) {
  if (problem.layout.columns > max_gemm_columns) return Method::gemv;
  if (problem.batch_invariant) return Method::gemm;
  return (problem.experts != 0 ? problem.tokens : problem.m) * x_rows_per_token(problem.x_type) <= max_x_rows
             ? Method::gemv
             : Method::none;
}

// The sum over a routed product's experts of term(rows that it can expect, chance that it has any). Experts within an
// octave of popularity count as alike.
template <class Term>
double sum_over_experts(const Problem& problem, const Term& term) {
  const double choices = static_cast<double>(problem.m) / problem.tokens;
  const double harmonic = std::log(problem.experts + 0.5) + std::numbers::egamma;
  double sum = 0;
  for (int first = 1; first <= problem.experts; first *= 2) {
    const int count = std::min(first, problem.experts - first + 1);
    const double share = problem.skewed ? 1 / (harmonic * (first + (count - 1) / 2.0)) : 1.0 / problem.experts;
    const double chosen = std::min(1.0, choices * share);
    sum += count * term(problem.tokens * chosen, 1 - std::pow(1 - chosen, problem.tokens));
  }
  return sum;
}

size_t prepared_bytes(const Layout& layout, int64_t max_m) {
  return std::min(max_m, max_prepared_f32_tokens) * prepared_columns(layout) * sizeof(float);
}

// How many rows of x can be prepared in so many bytes.
int tokens_in(size_t bytes, const Layout& layout, int64_t m, DType x_type) {
  const size_t tokens = std::min(bytes, prepared_bytes(layout, m)) / (prepared_columns(layout) * size_of(x_type));
  return static_cast<int>(std::min<size_t>(tokens, m));
}

Plan fastest_plan(const Problem& problem, const Gpu& gpu, const Plan& fixed) {
  const Method method = fixed.method != Method::none ? fixed.method : promised_method(problem);
  const auto gemv = method != Method::gemm ? plan_gemv(fixed.gemv, problem, gpu) : std::nullopt;
  const auto gemm = method != Method::gemv ? plan_gemm(fixed.gemm, problem, gpu) : std::nullopt;
  if (gemm && (!gemv || expected_clocks(*gemm, problem, gpu) < expected_clocks(*gemv, problem, gpu))) {
    return {fixed.arch, launch_tokens(*gemm, problem), Method::gemm, {}, *gemm};
  }
  if (!gemv) {
    fail(NYBBLE_INVALID_ARGUMENT,
         "the plan's settings contradict each other, or need more warps, shared memory or SMs than there are");
  }
  const int64_t tokens = gemv->prepare_x != 0 ? problem.scratch_tokens : max_passes * gemv->tokens;
  return {fixed.arch, tokens, Method::gemv, *gemv};
}

// Scratch changes no bit, so a call with less than it could use takes the order of sums of one with all.
Plan with_order_of_full_scratch(Plan fixed, Problem problem, const Gpu& gpu) {
  problem.scratch_tokens = tokens_in(SIZE_MAX, problem.layout, problem.m, problem.x_type);
  problem.holds_slices = !has_clusters(gpu.arch);
  const Plan full = fastest_plan(problem, gpu, fixed);
  fixed.method = full.method;
  fixed.gemv.split_k = full.gemv.in_scratch ? 0 : full.gemv.split_k;
  fixed.gemv.k_warps = full.gemv.in_scratch ? full.gemv.split_k : full.gemv.k_warps;
  fixed.gemm.split_k = full.gemm.split_k;
  return fixed;
}

}  // namespace

double Problem::matrices_read() const {
  return experts == 0 ? 1 : sum_over_experts(*this, [](double /*rows*/, double touched) { return touched; });
}

// An expert needs one more pass wherever its rows, give or take their spread, go past the end of one.
int64_t Problem::passes(int rows) const {
  if (experts == 0) return ceil_div<int64_t>(m, rows);
  const double passes = sum_over_experts(*this, [&](double expected, double touched) {
    const double nearest = std::max(1.0, std::round(expected / rows));
    const double beyond = 0.5 + (expected - nearest * rows - 0.5) / (3 * std::sqrt(expected));
    return touched * nearest + (nearest * rows < tokens ? std::clamp(beyond, 0.0, 1.0) : 0);
  });
  return std::max<int64_t>(1, std::llround(passes));
}

int Plan::batch_tokens() const {
  if (method == Method::none) return fallback_pass_tokens;
  return method == Method::gemv ? gemv.tokens : gemm_shapes[gemm.shape].block_tokens();
}

size_t x_scratch_bytes(const Layout& layout, int64_t max_m, Activations activations) {
  const size_t rounded =
      activations == Activations::fp8 ? rounded_bytes(layout, std::min(max_m, max_rounded_tokens)) : 0;
  return std::max(prepared_bytes(layout, max_m), rounded);
}

size_t scratch_bytes(const Layout& layout, int64_t max_m, Arch arch, Activations activations) {
  if (max_m == 0 || (arch == Arch::fallback && activations != Activations::fp8)) return 0;
  const int64_t x_rows = std::min(max_m, max_slice_sums_bytes) * x_rows_per_token(DType::f32);
  const int64_t slices = std::min(slice_sums_bytes(layout, x_rows, max_split_k), max_slice_sums_bytes);
  return copy_bytes + x_scratch_bytes(layout, max_m, activations) + (has_clusters(arch) ? 0 : slices);
}

Problem make_problem(const View& x, const Weights& w, const Epilogue& epilogue, const MatmulOptions& options,
                     Arch arch) {
  const bool is_e4m3 = x.dtype == DType::e4m3;
  const DType x_type = is_e4m3 ? DType::bf16 : x.dtype;
  XAccess access = is_e4m3 || can_copy(x) ? XAccess::copied : XAccess::gathered_as_it_lies;
  if (must_gather(x, w)) access = XAccess::gathered;
  const size_t bytes = options.scratch.bytes;
  return {.layout = w.layout,
          .m = x.rows,
          .x_type = x_type,
          .x_access = access,
          .batch_invariant = options.batch_invariant,
          .scratch_tokens = tokens_in(bytes - std::min<size_t>(bytes, copy_bytes), w.layout, x.rows, x_type),
          .exact_y = is_exact(epilogue),
          .holds_slices = !has_clusters(arch) && bytes >= scratch_bytes(w.layout, x.rows, arch, options.activations),
          .may_round_x = options.activations == Activations::fp8};
}

Problem make_routed_problem(const RoutedProduct& product, int64_t tokens, int64_t choices, DType x_type,
                            const MatmulOptions& options) {
  return {.layout = Layout(product.w->descriptor.stored),
          .m = tokens * choices,
          .x_type = x_type,
          .x_access = XAccess::copied,
          .batch_invariant = options.batch_invariant,
          .scratch_tokens = 0,
          .exact_y = is_exact(product.epilogue),
          .experts = static_cast<int>(product.w->descriptor.experts),
          .tokens = static_cast<int>(tokens),
          .x_rows = static_cast<int>(product.w->descriptor.gate.exists() ? tokens : tokens * choices),
          .is_sorted = tokens > 1,
          .may_round_x = options.activations == Activations::fp8};
}

bool is_copyable(const View& x, const Weights& w) { return can_copy(x) && !must_gather(x, w); }

Plan make_plan(const Problem& problem, Gpu gpu, const Plan& fixed) {
  if (fixed.arch == Arch::fallback || !suits_tensor_cores(problem))
    return {Arch::fallback, max_passes * fallback_pass_tokens};
  gpu.arch = fixed.arch;
  const bool lacks_scratch = (!has_clusters(gpu.arch) && !problem.holds_slices) ||
                             (problem.x_access != XAccess::copied &&
                              problem.scratch_tokens < tokens_in(SIZE_MAX, problem.layout, problem.m, problem.x_type));
  return fastest_plan(problem, gpu,
                      lacks_scratch && problem.experts == 0 ? with_order_of_full_scratch(fixed, problem, gpu) : fixed);
}

Plan make_plan(const Problem& problem, const Gpu& gpu) { return make_plan(problem, gpu, {gpu.arch, 0}); }

Plan recall_plan(const Problem& problem, const Gpu& gpu) {
  struct Entry {
    Problem problem;
    Gpu gpu;
    Plan plan;
  };
  // A model has a handful of shapes, so a short list that is overwritten in turn will do.
  thread_local std::array<std::optional<Entry>, 32> recent;
  thread_local size_t oldest = 0;
  for (const std::optional<Entry>& entry : recent) {
    if (entry && entry->problem == problem && entry->gpu == gpu) return entry->plan;
  }
  return recent[oldest++ % recent.size()].emplace(Entry{problem, gpu, make_plan(problem, gpu)}).plan;
}

}  // namespace nybble::impl::cuda
