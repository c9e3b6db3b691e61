#include "cuda/plan.hpp"

#include <algorithm>
#include <optional>

#include "cuda/decode_planner.hpp"

namespace nybble::impl::cuda {
namespace {

// The limit of a grid's second dimension.
constexpr int64_t max_passes = 65535;

// Enough to fill a GPU. More rows of x are prepared in turns, so that the scratch stays small.
constexpr int64_t max_prepared_tokens = 256;

}  // namespace

size_t scratch_bytes(const Layout& layout, int64_t max_m) {
  return max_m == 0 ? 0 : std::min(max_m, max_prepared_tokens) * prepared_columns(layout) * sizeof(float) + copy_bytes;
}

Problem make_problem(const View& x, const Weights& w, const MatmulOptions& options) {
  const auto aligned = [](int64_t bytes) { return bytes % copy_bytes == 0; };
  XAccess access = XAccess::copied;
  if (!aligned(reinterpret_cast<intptr_t>(x.data)) || !aligned(x.row_stride * 2)) access = XAccess::gathered_as_it_lies;
  if (x.dtype == DType::f32 || w.column_map != nullptr || !aligned(x.columns * 2)) access = XAccess::gathered;
  const size_t aligned_scratch = options.scratch_bytes - std::min<size_t>(options.scratch_bytes, copy_bytes);
  const size_t tokens = std::min<size_t>(aligned_scratch / (prepared_columns(w.layout) * size_of(x.dtype)),
                                         std::min(x.rows, max_prepared_tokens));
  return {w.layout, x.rows, x.dtype, access, options.batch_invariant, static_cast<int>(tokens)};
}

Plan make_plan(const Problem& problem, Gpu gpu, const Plan& fixed) {
  if (fixed.kernel == Kernel::plain) return {Kernel::plain, max_passes * plain_pass_tokens, {}};
  gpu.best_kernel = fixed.kernel;
  const DecodePlan decode = plan_decode(fixed.decode, problem, gpu);
  return {fixed.kernel, decode.prepare_x != 0 ? problem.scratch_tokens : max_passes * decode.tokens, decode};
}

Plan make_plan(const Problem& problem, const Gpu& gpu) { return make_plan(problem, gpu, {gpu.best_kernel, 0, {}}); }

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
