#include "cuda/plan/gemv_planner.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include "cuda/plan/gemv_model.hpp"
#include "cuda/plan/model.hpp"

namespace nybble::impl::cuda {
namespace {

// Up to this M, a row's bits do not depend on M.
constexpr int invariant_rows = 8;

int or_else(int setting, int otherwise) { return setting != 0 ? setting : otherwise; }

// Where few experts get more than one tile of x, the kernel for one tile is the faster.
int pass_tokens(const Problem& problem) {
  const int tile_tokens = operand_rows / x_rows_per_token(problem.x_type);
  if (problem.experts == 0) return static_cast<int>(std::min<int64_t>(problem.m, int64_t{2} * tile_tokens));
  return std::min(problem.tokens,
                  2 * problem.m <= int64_t{problem.experts} * tile_tokens ? tile_tokens : 2 * tile_tokens);
}

void choose_x_copies(DecodePlan& plan, const Problem& problem, const Gpu& gpu) {
  plan.bulk_x = !plan.gather_x && has_clusters(gpu.best_kernel) &&
                DecodeGeometry(problem.layout, problem.x_type, plan).x_pitch <= max_box_bytes;
  // A bulk copy takes only one of them, but the others help to write y, and shift the multipliers of a second block to
  // other schedulers.
  const int spare_warps = max_block_warps - 1 - plan.band_strips * plan.phases;
  const int enough_to_copy = std::min(3, ceil_div(plan.tokens * x_rows_per_token(problem.x_type), 3));
  plan.x_warps = or_else(plan.x_warps, plan.gather_x ? spare_warps : std::min(spare_warps, enough_to_copy));
}

void choose_ring(DecodePlan& plan, const Problem& problem, const Gpu& gpu) {
  // Half a multiprocessor, even where less would do: a third block would leave another multiprocessor idle.
  // A block of the kernel that prepares x needs its reserve beside the two.
  const int half = (gpu.shared_bytes - plan.prepare_x * reserved_shared_bytes) / 2 - reserved_shared_bytes;
  const auto geometry = [&] { return DecodeGeometry(problem.layout, problem.x_type, plan); };
  const auto stages_that_fit = [&] { return (half - geometry().ring_offset) / geometry().stage_bytes; };
  if (plan.stage_chunks == 0) {
    // Short copies are slow to issue, but a ring of two stages is worse, and so is waiting for all of K at once.
    plan.stage_chunks = std::max(plan.phases, plan.band_strips == 1 ? 4 : 2);
    while (plan.stage_chunks > plan.phases &&
           (stages_that_fit() < 3 || plan.stage_chunks >= geometry().stretch_chunks)) {
      plan.stage_chunks /= 2;
    }
  }
  const int all_of_k = ceil_div(geometry().stretch_chunks, plan.stage_chunks);
  plan.stages = or_else(plan.stages, std::min(all_of_k, std::clamp(stages_that_fit(), 2, max_stages)));
  plan.shared_bytes = std::max(half, geometry().used_bytes);
}

void choose_pacing(DecodePlan& plan, const Problem& problem, const Gpu& gpu) {
  const DecodeGeometry geometry(problem.layout, problem.x_type, plan);
  const int64_t experts = std::llround(problem.matrices_read());
  const int blocks_at_once =
      static_cast<int>(std::min<int64_t>(experts * geometry.bands * plan.split, int64_t{2} * gpu.multiprocessors));
  const auto read_clocks = static_cast<int64_t>(experts * problem.layout.bytes() / gpu.memory_bytes_per_clock);

  // Requests in flight must cover the memory's latency under load, and at best the gap between two kernels. Those
  // beyond only queue, and hold up the end of the previous kernel, which is most of a small matrix's time.
  constexpr int64_t latency_clocks = 1900;
  constexpr int64_t gap_clocks = 4400;
  const auto clocks_in_flight = static_cast<int>(std::clamp(read_clocks / 4, latency_clocks, gap_clocks));
  const int bytes_in_flight = clocks_in_flight * gpu.memory_bytes_per_clock / blocks_at_once;
  const int stage_weight_bytes = geometry.x_offset;
  const int window = (bytes_in_flight + stage_weight_bytes / 2) / stage_weight_bytes;
  plan.window = or_else(plan.window, std::clamp(window, 1, plan.stages));

  // Over a long kernel, lone blocks drift so far apart that the first leave before the last admit the next kernel.
  // Its blocks then land two to a multiprocessor, which costs more than the gap that starting them early leaves.
  // And a kernel with a table needs the time to fill it.
  constexpr int64_t long_kernel_clocks = 30000;
  plan.admits_next_early = (blocks_at_once <= gpu.multiprocessors && read_clocks > long_kernel_clocks) ||
                           problem.layout.family == Family::table;
}

// Given how the work is divided, fills in whichever of the other settings are still 0.
DecodePlan complete(DecodePlan plan, const Problem& problem, const Gpu& gpu) {
  plan.tokens = pass_tokens(problem);
  plan.gather_x = problem.x_access != XAccess::copied && plan.prepare_x == 0;
  choose_ring(plan, problem, gpu);
  choose_x_copies(plan, problem, gpu);
  choose_pacing(plan, problem, gpu);
  return plan;
}

bool can_run(const DecodePlan& plan, const Gpu& gpu) {
  return plan.shared_bytes + reserved_shared_bytes <= gpu.shared_bytes && plan.window <= plan.stages &&
         1 + plan.x_warps + plan.band_strips * plan.phases <= max_block_warps;
}

using Choice = Fastest<DecodePlan>;

// The best band, and way to get x, for a given order of sums.
Choice fastest_band(DecodePlan plan, const Problem& problem, const Gpu& gpu) {
  Choice best;
  const bool can_prepare =
      problem.x_access != XAccess::copied && problem.scratch_tokens >= std::min<int64_t>(problem.m, max_x_rows);
  const int most_prepare_x = can_prepare ? 1 : 0;
  const int least_prepare_x = std::min(plan.prepare_x, most_prepare_x);
  const int most = std::min(max_multiply_warps / plan.phases, or_else(plan.band_strips, problem.layout.strips));
  for (plan.band_strips = or_else(plan.band_strips, 1); plan.band_strips <= most; ++plan.band_strips) {
    for (plan.prepare_x = least_prepare_x; plan.prepare_x <= most_prepare_x; ++plan.prepare_x) {
      const DecodePlan candidate = complete(plan, problem, gpu);
      if (can_run(candidate, gpu)) best.keep_faster({candidate, expected_clocks(candidate, problem, gpu)});
    }
  }
  return best;
}

// Calls visit(plan) with each order of sums, a `split` and `phases`, that agrees with the settings in `fixed`.
template <class Visit>
void for_each_order(const DecodePlan& fixed, const Problem& problem, const Gpu& gpu, const Visit& visit) {
  if (fixed.split != 0 && !std::has_single_bit<unsigned>(fixed.split)) return;
  // No block of a cluster is left without a chunk, even where a larger split is forced.
  const int wanted_split = or_else(fixed.split, has_clusters(gpu.best_kernel) ? max_split : 1);
  const auto most_split = static_cast<int>(std::bit_floor<unsigned>(std::min(wanted_split, problem.layout.chunks)));
  DecodePlan plan = fixed;
  for (plan.split = fixed.split != 0 ? most_split : 1; plan.split <= most_split; plan.split *= 2) {
    for (plan.phases = 1; plan.phases <= max_multiply_warps; plan.phases *= 2) {
      if (or_else(fixed.phases, plan.phases) == plan.phases && fixed.stage_chunks % plan.phases == 0) visit(plan);
    }
  }
}

// Rows that must keep their bits all take one order: the best for one row and for eight together, whatever this call's
// M, view and scratch. It must also serve a full pass, which `batch_invariant` asks of it.
DecodePlan invariant_order(const DecodePlan& fixed, Problem problem, const Gpu& gpu) {
  if (problem.x_access == XAccess::gathered_as_it_lies) problem.x_access = XAccess::copied;
  problem.scratch_tokens = max_x_rows;
  problem.experts = 0;
  Choice best;
  for_each_order(fixed, problem, gpu, [&](const DecodePlan& order) {
    const auto clocks_at = [&](int64_t m) {
      problem.m = m;
      return fastest_band(order, problem, gpu).clocks;
    };
    if (std::isfinite(clocks_at(max_x_rows))) best.keep_faster({order, clocks_at(1) + clocks_at(invariant_rows)});
  });
  return best.plan.value_or(fixed);
}

}  // namespace

std::optional<DecodePlan> plan_decode(DecodePlan fixed, const Problem& problem, const Gpu& gpu) {
  if ((problem.experts == 0 && problem.m <= invariant_rows) || problem.batch_invariant)
    fixed = invariant_order(fixed, problem, gpu);
  Choice best;
  for_each_order(fixed, problem, gpu,
                 [&](const DecodePlan& order) { best.keep_faster(fastest_band(order, problem, gpu)); });
  return best.plan;
}

}  // namespace nybble::impl::cuda
