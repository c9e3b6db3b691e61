#include "cuda/plan/gemv_planner.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "cuda/plan/gemv_model.hpp"
#include "cuda/plan/model.hpp"

namespace nybble::impl::cuda {
namespace {

// Up to this M, a row's bits do not depend on M.
constexpr int invariant_rows = 8;

int or_else(int setting, int otherwise) { return setting != 0 ? setting : otherwise; }

int pass_tokens(const Problem& problem) {
  const int tile_tokens = operand_rows / x_rows_per_token(problem.x_type);
  if (problem.experts != 0) return std::min(problem.tokens, tile_tokens);
  return static_cast<int>(std::min<int64_t>(problem.m, int64_t{2} * tile_tokens));
}

bool has_whole_sm(const GemvPlan& plan, const Problem& problem, const Gpu& gpu) {
  return !has_pdl(gpu.arch) && problem.experts == 0 &&
         problem.passes(plan.tokens) * ceil_div(problem.layout.strips, plan.cta_strips) * plan.split_k <= gpu.sms;
}

void choose_producers(GemvPlan& plan, const Problem& problem, const Gpu& gpu) {
  plan.tma_x = !plan.gather_x && !plan.is_queued && has_tma(gpu.arch) &&
               GemvGeometry(problem.layout, problem.x_type, plan).x_pitch <= max_box_bytes;
  const bool is_lone = has_whole_sm(plan, problem, gpu);
  plan.weight_warps = or_else(plan.weight_warps, is_lone ? max_weight_warps : 1);
  if (plan.spreads) plan.x_warps = spread_x_warps;
  if (is_lone) plan.x_warps = or_else(plan.x_warps, max_lone_cta_warps - max_consumer_warps - max_weight_warps);
  // A TMA copy takes only one x warp, but the others help to write y, and shift the consumers of a second CTA to
  // other schedulers.
  const int spare_warps = max_cta_warps - 1 - plan.cta_strips * plan.k_warps;
  const int enough_to_copy = std::min(3, ceil_div(plan.tokens * x_rows_per_token(problem.x_type), 3));
  plan.x_warps = or_else(plan.x_warps, plan.gather_x ? spare_warps : std::min(spare_warps, enough_to_copy));
}

void choose_stages(GemvPlan& plan, const Problem& problem, const Gpu& gpu) {
  // Half an SM or all, even where less would do: a third CTA would leave another SM idle.
  // A CTA of the kernel that prepares x needs its reserve beside the two.
  const int ctas_per_sm = has_whole_sm(plan, problem, gpu) ? 1 : gemv_ctas_per_sm;
  const int room = (gpu.shared_bytes - plan.prepare_x * reserved_shared_bytes) / ctas_per_sm - reserved_shared_bytes;
  const auto geometry = [&] { return GemvGeometry(problem.layout, problem.x_type, plan); };
  const auto stages_that_fit = [&] { return (room - geometry().stages_offset) / geometry().stage_bytes; };
  if (plan.in_scratch) plan.stage_chunks = or_else(plan.stage_chunks, 1);
  if (plan.stage_chunks == 0) {
    // Short copies are slow to issue, but a pipeline of two stages is worse, and so is waiting for all of K at once.
    plan.stage_chunks = std::max(plan.k_warps, plan.cta_strips == 1 ? 4 : 2);
    while (plan.stage_chunks > plan.k_warps &&
           (stages_that_fit() < 3 || plan.stage_chunks >= geometry().slice_chunks + (plan.is_queued ? 1 : 0))) {
      plan.stage_chunks /= 2;
    }
  }
  const int all_of_k = plan.is_queued ? max_stages : ceil_div(geometry().slice_chunks, plan.stage_chunks);
  plan.stages = or_else(plan.stages, std::min(all_of_k, std::clamp(stages_that_fit(), 2, max_stages)));
  plan.shared_bytes = std::max(room, geometry().used_bytes);
}

void choose_pacing(GemvPlan& plan, const Problem& problem, const Gpu& gpu) {
  const GemvGeometry geometry(problem.layout, problem.x_type, plan);
  const int64_t experts = std::llround(problem.matrices_read());
  const int ctas_at_once = static_cast<int>(
      std::min<int64_t>(experts * geometry.n_blocks * plan.split_k, int64_t{gemv_ctas_per_sm} * gpu.sms));
  const float read_clocks = real(experts * problem.layout.bytes() / gpu.memory_bytes_per_clock);
  const GemvRates& rates = rates_of(gpu.arch).gemv;

  // Requests in flight must cover the memory's latency under load, and at best the gap between two kernels. Those
  // beyond only queue, and hold up the end of the previous kernel, which is most of a small matrix's time.
  const auto clocks_in_flight =
      static_cast<int>(std::clamp(read_clocks / 4, gpu.clocks(rates.latency_ns), gpu.clocks(rates.gap_ns)));
  const int bytes_in_flight = clocks_in_flight * gpu.memory_bytes_per_clock / ctas_at_once;
  const int stage_weight_bytes = geometry.x_offset;
  const int window = (bytes_in_flight + stage_weight_bytes / 2) / stage_weight_bytes;
  plan.window = or_else(plan.window, std::clamp(window, 1, plan.stages));

  // Over a long kernel, lone CTAs drift so far apart that the first leave before the last trigger the next kernel.
  // Unless they spread, its CTAs then land two to an SM, which costs more than the gap that starting them early leaves.
  // And a kernel with a table needs the time to fill it.
  plan.triggers_pdl_early =
      (!plan.spreads && ctas_at_once <= gpu.sms && read_clocks > gpu.clocks(rates.long_kernel_ns)) ||
      problem.layout.family == Family::table;
}

// Given how the work is divided, fills in whichever of the other settings are still 0.
GemvPlan complete(GemvPlan plan, const Problem& problem, const Gpu& gpu) {
  plan.tokens = pass_tokens(problem);
  plan.is_queued = problem.is_sorted;
  plan.gather_x = problem.x_access != XAccess::copied && plan.prepare_x == 0;
  const int64_t clusters = problem.passes(plan.tokens) * ceil_div(problem.layout.strips, plan.cta_strips);
  // A short kernel loses more by starting few CTAs early than it gains by their places. So does one that has a table
  // to fill, and little to multiply.
  const bool is_mostly_table =
      problem.layout.family == Family::table && plan.tokens * x_rows_per_token(problem.x_type) <= operand_rows;
  const float read_clocks = real(problem.layout.bytes() / gpu.memory_bytes_per_clock);
  plan.spreads = read_clocks > gpu.clocks(rates_of(gpu.arch).gemv.short_kernel_ns) && !is_mostly_table &&
                 can_spread(clusters, plan.split_k, problem, gpu) && !plan.gather_x &&
                 or_else(plan.x_warps, spread_x_warps) == spread_x_warps;
  choose_stages(plan, problem, gpu);
  choose_producers(plan, problem, gpu);
  choose_pacing(plan, problem, gpu);
  return plan;
}

bool can_run(const GemvPlan& plan, const Gpu& gpu) {
  return plan.shared_bytes + reserved_shared_bytes <= gpu.shared_bytes && plan.window <= plan.stages &&
         plan.stage_chunks % plan.k_warps == 0 && (plan.stage_chunks == 1 || !plan.in_scratch) &&
         (plan.weight_warps == 1 || !has_tma(gpu.arch)) &&
         plan.weight_warps + plan.x_warps + plan.cta_strips * plan.k_warps <= max_lone_cta_warps;
}

using Choice = Fastest<GemvPlan>;

// The best width of a CTA, and way to get x, for a given order of sums.
Choice fastest_width(GemvPlan plan, const Problem& problem, const Gpu& gpu) {
  Choice best;
  const bool can_prepare =
      problem.x_access != XAccess::copied && problem.scratch_tokens >= std::min<int64_t>(problem.m, max_x_rows);
  const int most_prepare_x = can_prepare ? 1 : 0;
  const int least_prepare_x = std::min(plan.prepare_x, most_prepare_x);
  const int most = std::min(max_consumer_warps / plan.k_warps, or_else(plan.cta_strips, problem.layout.strips));
  for (plan.cta_strips = or_else(plan.cta_strips, 1); plan.cta_strips <= most; ++plan.cta_strips) {
    for (plan.prepare_x = least_prepare_x; plan.prepare_x <= most_prepare_x; ++plan.prepare_x) {
      const GemvPlan candidate = complete(plan, problem, gpu);
      if (can_run(candidate, gpu)) best.keep_faster({candidate, expected_clocks(candidate, problem, gpu)});
    }
  }
  return best;
}

// Without clusters, `k_warps` alone stands for the order of sums. Those warps may then lie in one CTA, or each in one
// of `split_k`.
Choice fastest_of_order(GemvPlan order, const Problem& problem, const Gpu& gpu) {
  if (has_clusters(gpu.arch)) return fastest_width(order, problem, gpu);
  const int forced_split_k = std::exchange(order.split_k, 1);
  const bool can_split = order.k_warps > 1 && order.k_warps <= problem.layout.chunks && problem.experts == 0 &&
                         can_add_in_scratch(problem, problem.m, order.k_warps, gpu);
  Choice best = fastest_width(order, problem, gpu);
  // The same order must be possible for a call without scratch.
  if (!can_split || forced_split_k == 1 || (forced_split_k == 0 && !best.plan)) return best;
  if (forced_split_k > 1) best = {};
  std::swap(order.split_k, order.k_warps);
  order.in_scratch = true;
  best.keep_faster(fastest_width(order, problem, gpu));
  return best;
}

// Calls visit(plan) with each order of sums, a `split_k` and `k_warps`, that agrees with the settings in `fixed`.
template <class Visit>
void for_each_order(const GemvPlan& fixed, const Problem& problem, const Gpu& gpu, const Visit& visit) {
  if (fixed.split_k != 0 && !std::has_single_bit<unsigned>(fixed.split_k)) return;
  GemvPlan plan = fixed;
  const auto for_each_k_warps = [&] {
    for (plan.k_warps = 1; plan.k_warps <= max_consumer_warps; plan.k_warps *= 2) {
      if (or_else(fixed.k_warps, plan.k_warps) == plan.k_warps) visit(plan);
    }
  };
  if (!has_clusters(gpu.arch)) return for_each_k_warps();
  // No CTA of a cluster is left without a chunk, even where a larger split is forced.
  const int wanted_split_k = or_else(fixed.split_k, max_split_k);
  const auto most_split_k = static_cast<int>(std::bit_floor<unsigned>(std::min(wanted_split_k, problem.layout.chunks)));
  for (plan.split_k = fixed.split_k != 0 ? most_split_k : 1;
       plan.split_k <= most_split_k && gpu.can_split(plan.split_k); plan.split_k *= 2) {
    for_each_k_warps();
  }
}

// Rows that must keep their bits all take one order: the best for one row and for eight together, whatever this call's
// M, view and scratch. It must also serve a full pass, which `batch_invariant` asks of it.
GemvPlan invariant_order(const GemvPlan& fixed, Problem problem, const Gpu& gpu) {
  if (problem.x_access == XAccess::gathered_as_it_lies) problem.x_access = XAccess::copied;
  problem.scratch_tokens = max_x_rows;
  problem.holds_slices = problem.experts == 0;
  problem.experts = 0;
  Choice best;
  for_each_order(fixed, problem, gpu, [&](const GemvPlan& order) {
    const auto clocks_at = [&](int64_t m) {
      problem.m = m;
      return fastest_of_order(order, problem, gpu).clocks;
    };
    if (std::isfinite(clocks_at(max_x_rows))) best.keep_faster({order, clocks_at(1) + clocks_at(invariant_rows)});
  });
  return best.plan.value_or(fixed);
}

}  // namespace

std::optional<GemvPlan> plan_gemv(GemvPlan fixed, const Problem& problem, const Gpu& gpu) {
  // One warp takes items from the queue, for one CTA.
  if (problem.is_sorted) fixed.split_k = fixed.weight_warps = 1;
  if (!has_clusters(gpu.arch) && fixed.split_k > 1) {
    if (fixed.k_warps > 1) return std::nullopt;
    fixed.k_warps = fixed.split_k;
  }
  if ((problem.experts == 0 && problem.m <= invariant_rows) || problem.batch_invariant)
    fixed = invariant_order(fixed, problem, gpu);
  Choice best;
  for_each_order(fixed, problem, gpu,
                 [&](const GemvPlan& order) { best.keep_faster(fastest_of_order(order, problem, gpu)); });
  return best.plan;
}

}  // namespace nybble::impl::cuda
