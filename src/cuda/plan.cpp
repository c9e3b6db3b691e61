#include "cuda/plan.hpp"

#include <algorithm>
#include <cmath>
#include <optional>

#include "core/error.hpp"
#include "core/packed.hpp"
#include "cuda/decode_model.hpp"
#include "cuda/decode_planner.hpp"
#include "cuda/gemm_model.hpp"
#include "cuda/gemm_planner.hpp"

namespace nybble::impl::cuda {
namespace {

// The limit of a grid's second dimension.
constexpr int64_t max_passes = 65535;

// Enough to fill a GPU, and twice as many for 16-bit x. More rows are prepared in turns, so that the scratch stays
// small.
constexpr int64_t max_prepared_f32_tokens = 512;

// Tensor cores truncate as they add. Over a K beyond this, one running sum would drift by as much as f16 rounds.
constexpr int max_gemm_columns = 1 << 17;

// Bulk copies take rows that are aligned, in order and apart.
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

// No file has subscales with integer zero points. A 16-bit y or a gate cannot come between two launches.
bool suits_tensor_cores(const Problem& problem) {
  const Layout& layout = problem.layout;
  return !(layout.family == Family::zero_point && layout.has_subscales) &&
         (problem.exact_y || !needs_remainders(layout, problem.x_type));
}

// The method that the promises call for, if they leave no choice. The GEMM rounds weights, which is allowed only beyond
// one pass of the decode kernel.
Method promised_method(const Problem& problem) {
  if (problem.layout.columns > max_gemm_columns) return Method::decode;
  if (problem.batch_invariant) return Method::gemm;
  return (problem.experts != 0 ? problem.tokens : problem.m) * x_rows_per_token(problem.x_type) <= max_x_rows
             ? Method::decode
             : Method::none;
}

}  // namespace

double Problem::matrices_read() const { return experts == 0 ? 1 : experts * (1 - std::pow(1 - 1.0 / experts, m)); }

// An expert's last pass is half full, on average.
int64_t Problem::passes(int rows) const {
  if (experts == 0) return ceil_div<int64_t>(m, rows);
  const double touched = matrices_read();
  return std::llround(rows >= tokens ? touched : std::max(touched, static_cast<double>(m) / rows + touched / 2));
}

int Plan::batch_tokens() const {
  if (method == Method::none) return plain_pass_tokens;
  return method == Method::decode ? decode.tokens : gemm_shapes[gemm.shape].slab_tokens();
}

size_t scratch_bytes(const Layout& layout, int64_t max_m) {
  if (max_m == 0) return 0;
  return std::min(max_m, max_prepared_f32_tokens) * prepared_columns(layout) * sizeof(float) + copy_bytes;
}

Problem make_problem(const View& x, const Weights& w, const Epilogue& epilogue, const MatmulOptions& options) {
  XAccess access = can_copy(x) ? XAccess::copied : XAccess::gathered_as_it_lies;
  if (must_gather(x, w)) access = XAccess::gathered;
  const size_t usable = std::min(options.scratch.bytes, scratch_bytes(w.layout, x.rows));
  const size_t aligned = usable - std::min<size_t>(usable, copy_bytes);
  const size_t tokens = std::min<size_t>(aligned / (prepared_columns(w.layout) * size_of(x.dtype)), x.rows);
  return {w.layout, x.rows, x.dtype, access, options.batch_invariant, static_cast<int>(tokens), is_exact(epilogue)};
}

Problem make_routed_problem(const Stage& stage, int64_t tokens, int64_t choices, DType x_type,
                            const MatmulOptions& options) {
  return {.layout = Layout(stage.w->descriptor.stored),
          .m = tokens * choices,
          .x_type = x_type,
          .x_access = XAccess::copied,
          .batch_invariant = options.batch_invariant,
          .scratch_tokens = 0,
          .exact_y = is_exact(stage.epilogue),
          .experts = static_cast<int>(stage.w->descriptor.experts),
          .tokens = static_cast<int>(tokens)};
}

bool is_copyable(const View& x, const Weights& w) { return can_copy(x) && !must_gather(x, w); }

Plan make_plan(const Problem& problem, Gpu gpu, const Plan& fixed) {
  if (fixed.kernel == Kernel::plain || !suits_tensor_cores(problem))
    return {Kernel::plain, max_passes * plain_pass_tokens};
  gpu.best_kernel = fixed.kernel;
  const Method method = fixed.method != Method::none ? fixed.method : promised_method(problem);
  const auto decode = method != Method::gemm ? plan_decode(fixed.decode, problem, gpu) : std::nullopt;
  const auto gemm = method != Method::decode ? plan_gemm(fixed.gemm, problem, gpu) : std::nullopt;
  if (gemm && (!decode || estimate_clocks(*gemm, problem, gpu) < estimate_clocks(*decode, problem, gpu))) {
    return {fixed.kernel, launch_tokens(*gemm, problem), Method::gemm, {}, *gemm};
  }
  if (!decode) {
    fail(NYBBLE_INVALID_ARGUMENT,
         "the plan's settings contradict each other, or need more warps or shared memory than a block has");
  }
  const int64_t tokens = decode->prepare_x != 0 ? problem.scratch_tokens : max_passes * decode->tokens;
  return {fixed.kernel, tokens, Method::decode, *decode};
}

Plan make_plan(const Problem& problem, const Gpu& gpu) { return make_plan(problem, gpu, {gpu.best_kernel, 0}); }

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
