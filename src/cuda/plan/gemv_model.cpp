// The time is that of reading the weights from memory, or that of the busiest SM.
#include "cuda/plan/gemv_model.hpp"

#include <algorithm>

#include "cuda/plan/model.hpp"

namespace nybble::impl::cuda {
namespace {

constexpr int schedulers = 4;  // in an SM

float x_clocks_per_chunk(const GemvPlan& plan, float x_rows, int ctas_at_once, const Gpu& gpu, const GemvRates& rates) {
  if (plan.tma_x) return rates.tma_x_clocks / real(plan.stage_chunks);
  if (!plan.gather_x) return std::ceil(x_rows / real(2 * plan.x_warps)) * rates.x_copy_clocks;
  const int elements = ctas_at_once * plan.tokens * chunk_columns;  // at about one a clock
  return real(ceil_div(plan.tokens, 4)) * gpu.clocks(rates.x_gather_ns) / real(plan.x_warps) + real(elements);
}

}  // namespace

float estimate_clocks(const GemvPlan& plan, const Problem& problem, const Gpu& gpu, const Rates& all_rates) {
  const GemvRates& rates = all_rates.gemv;
  const Layout& layout = problem.layout;
  const GemvGeometry geometry(layout, problem.x_type, plan);
  const int64_t passes = problem.passes(plan.tokens);

  // A queue's batches are seldom full.
  const float x_rows = real(geometry.x_rows) * (plan.is_queued ? real(problem.m) / real(passes * plan.tokens) : 1);

  const int sms = gpu.clusters_at_once(plan.split_k) * plan.split_k;
  const int64_t grid = passes * geometry.n_blocks * plan.split_k;
  const auto ctas = ceil_div<int64_t>(grid, sms);  // on the busiest
  const int at_once = ctas > 1 && plan.shared_bytes <= gpu.shared_bytes / 2 ? 2 : 1;
  const float waves = real(ceil_div<int64_t>(ctas, at_once));

  const float efficiency =
      ctas > 1 ? rates.read_efficiency
               : rates.lone_cta_efficiency / (layout.family == Family::table ? rates.lone_table_slowdown : 1);
  const float memory = (plan.is_queued ? real(problem.matrices_read()) : real(passes)) * real(layout.bytes()) /
                       (efficiency * real(gpu.memory_bytes_per_clock));

  const float chunks = real(geometry.slice_chunks);
  const float clocks_per_chunk =
      real(plan.cta_strips * layout.chunk_bytes) / rates.weight_bytes_per_clock[plan.weight_warps > 1 ? 1 : 0] +
      x_rows * GemvGeometry::x_chunk_bytes / rates.x_bytes_per_clock;
  const float copying = real(at_once) * chunks * clocks_per_chunk *
                        (plan.window == 1 ? rates.single_stage_slowdown : 1) *
                        (plan.stage_chunks == 1 ? rates.single_chunk_slowdown : 1);

  const size_t kind = geometry.x_rows > operand_rows ? 1 : 0;
  const GemvRates::OfFamily& family = rates.families[rated_family(layout)];
  // CTAs with few warps put theirs on the same schedulers.
  const int busiest_scheduler = ceil_div(at_once * std::max(geometry.consumer_warps, schedulers), schedulers);
  const float sharing = std::max(plan.is_queued ? rates.queued_warps_to_hide_latency : family.warps_to_hide_latency,
                                 real(busiest_scheduler));
  const float multiplying =
      real(ceil_div(geometry.slice_chunks, plan.k_warps)) * sharing *
      (family.chunk_clocks[kind] + real(chunk_steps / sum_steps(layout)) * family.clocks_per_sum[kind]);

  const float adding_up = real(geometry.consumer_warps) * rates.source_clocks * real(geometry.x_rows) / operand_rows +
                          (plan.in_scratch ? 0 : real(geometry.split_k_bits) * rates.split_k_clocks);
  const float loop = overlapped(copying, multiplying, chunks * x_clocks_per_chunk(plan, x_rows, at_once, gpu, rates));
  if (plan.is_queued) {
    const float items = std::max(1.0F, real(grid) / real(at_once * sms));  // of a CTA
    const float steady = overlapped(memory, items * (loop * rates.queued_slowdown + rates.item_clocks + adding_up));
    return steady * (1 + all_rates.queue_tail / items) + rates.cta_clocks;
  }
  const float crowded_sms = std::min(1.0F, real(grid) / real(sms) - 1);
  const float starting = ctas > 1 ? crowded_sms * family.crowded_clocks
                                  : real(geometry.n_blocks * geometry.x_rows) * rates.shared_x_clocks;
  const float wave = loop + rates.cta_clocks + starting + adding_up;
  const float looping = passes == 1 || problem.experts != 0 ? 1 : rates.passes_slowdown;
  return looping * overlapped(memory, waves * wave) + (plan.prepare_x != 0 ? gpu.clocks(all_rates.preparing_ns) : 0) +
         (plan.in_scratch ? adding_clocks(problem, problem.m, plan.split_k, gpu, all_rates) : 0);
}

}  // namespace nybble::impl::cuda
