// The time is that of the busiest SM, or of reading the weights from memory.
#include "cuda/plan/gemm_model.hpp"

#include <algorithm>

#include "cuda/plan/gemm_planner.hpp"
#include "cuda/plan/model.hpp"

namespace nybble::impl::cuda {
namespace {

// What falls to the busiest SM.
struct Load {
  Load(const GemmPlan& plan, const GemmGeometry& geometry, const Problem& problem, const Gpu& gpu)
      : tokens(real(geometry.block_tokens)), width(real(plan.block_m)) {
    const int wave = gpu.clusters_at_once(plan.ranks(), plan.ctas_per_sm);
    const int whole_waves = ceil_div(geometry.cta_tiles, wave);
    if (problem.is_sorted) {
      tokens = std::min(tokens, real(problem.m) / real(geometry.m_blocks));
      const GemmShape& shape = gemm_shapes[plan.shape];
      width = std::clamp(tokens + real(shape.width_step) / 2, real(shape.least_width(problem.layout.code_bits)), width);
    }
    if (problem.is_sorted && whole_waves > 1) {
      waves = real(geometry.cta_tiles) / real(wave);
      cta_tiles = waves * real(plan.ctas_per_sm);
      warpgroup_tiles = cta_tiles * real(geometry.n_block_parts.first(plan.n_blocks)) / real(plan.n_blocks);
      return;
    }
    int in_last_wave = 1;
    while (gpu.clusters_at_once(plan.ranks(), in_last_wave) < geometry.cta_tiles - (whole_waves - 1) * wave)
      ++in_last_wave;
    waves = real(whole_waves);
    cta_tiles = real((whole_waves - 1) * plan.ctas_per_sm + in_last_wave);
    const int larger =
        ceil_div(geometry.n_block_parts.larger_parts * geometry.m_blocks, gpu.clusters_at_once(plan.ranks()));
    warpgroup_tiles = cta_tiles * real(geometry.n_block_parts.smallest) + std::min(cta_tiles, real(larger));
  }

  float waves;
  float cta_tiles;
  float warpgroup_tiles;
  float tokens;  // of a CTA tile, on average
  float width;   // the rows of x that the tensor cores take for them
};

float clocks_per_step(const GemmRates::Loop& loop, const GemmShape& shape, float width, const Problem& problem,
                      const GemmRates& rates) {
  const Layout& layout = problem.layout;
  const bool fused =
      !shape.fp8() && problem.x_type == DType::bf16 && layout.codec_family() == Family::zero_point && !layout.has_zeros;
  const float clocks = loop.per_x_row * width * real(shape.x_column_bytes()) / 2 + loop.dequantizing -
                       (fused ? rates.fused_scale_saving : 0) + (shape.fp8() ? loop.rounding_to_fp8 : 0);
  if (is_one_group(layout)) return clocks;
  const float of_f32 = rates.f32_scaling + (layout.codec_family() == Family::offset ? rates.f32_offsets : 0);
  return clocks + loop.small_groups[rated_family(layout)] + (layout.has_regular_groups ? 0 : rates.odd_groups) +
         (shape.f32_x() ? of_f32 * real(shape.block_m) : 0);
}

float clocks_per_chunk(const GemmPlan& plan, const Load& load, const Problem& problem, const Gpu& gpu,
                       const GemmRates& rates) {
  const Layout& layout = problem.layout;
  const GemmShape& shape = gemm_shapes[plan.shape];
  const float steps = real(chunk_steps * shape.warp_tiles) * rates.step_slowdown;
  const float loading_x =
      rates.ldmatrix_per_x_row * real(shape.block_m * shape.x_column_bytes()) / real(2 * shape.warp_tiles);
  const float throttled = shape.x == XKind::half && is_one_group(layout) ? rates.least_per_x_row * load.width : 0;
  const float step = std::max(clocks_per_step(rates.hidden, shape, load.width, problem, rates), throttled);
  const float multiplying = load.warpgroup_tiles * steps * (step + loading_x);
  const float waiting = load.waves * steps * clocks_per_step(rates.alone, shape, load.width, problem, rates);

  const float x_bytes = load.cta_tiles * load.tokens * chunk_columns * real(shape.f32_x() ? 4 : shape.x_column_bytes());
  const float copying = (x_bytes + load.warpgroup_tiles * real(shape.warpgroup_strips() * layout.chunk_bytes)) /
                        rates.copy_bytes_per_clock;
  // wgmma holds on to a stage until it has begun the next. Of two, only one is then ever in flight, and no copy hides
  // the latency of another.
  const float lone_copy = shape.wgmma && plan.stages == 2 ? copying / load.cta_tiles : 0;
  const float refilling = load.waves * (gpu.clocks(rates.refill_ns) / real(plan.stages - 1) + lone_copy);
  const float gathering = plan.gather_x ? load.waves * load.tokens * gpu.clocks(rates.gather_ns_per_token) : 0;
  return overlapped(multiplying, waiting, copying, refilling, gathering) + rates.copy_share * copying;
}

float ending_clocks(const GemmPlan& plan, const Load& load, const Problem& problem, const Gpu& gpu,
                    const Rates& all_rates) {
  const GemmRates& rates = all_rates.gemm;
  const float units = load.warpgroup_tiles * real(plan.warp_tiles) * load.width;
  const float storing = load.waves * rates.wave_clocks + units * rates.store_clocks_per_unit;
  if (plan.reduction == Reduction::none) return storing;
  if (plan.reduction == Reduction::in_turn) return storing + load.waves * real(plan.split_k) * rates.slice_clocks;
  if (plan.reduction == Reduction::scratch) {
    return storing + adding_clocks(problem, modelled_tokens(plan, problem), plan.split_k, gpu, all_rates);
  }
  return storing + load.waves * (rates.exchange_clocks + real(plan.split_k) * rates.exchange_clocks_per_rank) +
         units * (rates.exchange_clocks_per_unit + real(plan.split_k) * rates.exchange_clocks_per_unit_and_rank);
}

float placement_slowdown(const GemmPlan& plan, const GemmGeometry& geometry, const Load& load, const Gpu& gpu,
                         const GemmRates& rates) {
  if (plan.spreads) return rates.spread_slowdown;
  const bool full = real(geometry.cta_tiles * plan.split_k) > load.cta_tiles * real(gpu.sms - 4);
  return 1 + rates.uneven_placement + (plan.split_k > 2 ? rates.uneven_placement_of_clusters : 0) +
         (full && !gemm_shapes[plan.shape].triggers_pdl_early() ? rates.uneven_placement_when_full : 0);
}

float rounding_clocks(int64_t tokens, const Problem& problem, const Gpu& gpu, const GemmRates& rates) {
  const int64_t rows = problem.experts == 0 ? tokens : problem.x_rows;
  const float bytes = real(rows * problem.layout.columns) * real(size_of(problem.x_type) + 1);
  return gpu.clocks(rates.rounding_ns) + bytes / (rates.read_efficiency * real(gpu.memory_bytes_per_clock));
}

}  // namespace

float estimate_clocks(const GemmPlan& plan, const Problem& problem, const Gpu& gpu, const Rates& all_rates) {
  const GemmRates& rates = all_rates.gemm;
  const Layout& layout = problem.layout;
  const int64_t tokens = modelled_tokens(plan, problem);
  const GemmGeometry geometry(layout, tokens, plan);
  const Load load(plan, geometry, problem, gpu);

  const float memory =
      real(problem.matrices_read()) * real(layout.bytes()) / (rates.read_efficiency * real(gpu.memory_bytes_per_clock));
  const float loop = real(geometry.rank_chunks.size(0)) * clocks_per_chunk(plan, load, problem, gpu, rates);
  const bool overlaps_next = has_pdl(gpu.arch) && load.cta_tiles < real(plan.ctas_per_sm);
  const float preparing =
      gpu.clocks(all_rates.preparing_ns) + real(tokens * layout.columns) / rates.prepared_elements_per_clock;
  const bool fills_late = plan.ctas_per_sm == 1 && !problem.is_sorted && !gemm_shapes[plan.shape].triggers_pdl_early();
  const float no_room = gpu.clocks(rates.no_room_ns + (layout.has_lookups() && fills_late ? rates.lookups_ns : 0));
  const float launch =
      overlapped(memory, loop * (overlaps_next ? placement_slowdown(plan, geometry, load, gpu, rates) : 1)) +
      ending_clocks(plan, load, problem, gpu, all_rates) + gpu.clocks(rates.launch_ns) + (overlaps_next ? 0 : no_room) +
      (plan.prepare_x != 0 ? preparing : 0) + (plan.fp8 != 0 ? rounding_clocks(tokens, problem, gpu, rates) : 0);
  if (problem.is_sorted)
    return launch * (load.waves > 1 ? 1 + all_rates.queue_tail / load.waves : 1) *
           (plan.ctas_per_sm > 1 ? rates.routed_sharing_slowdown : 1) * (plan.fp8 != 0 ? rates.sorted_fp8_slowdown : 1);
  return launch * real(ceil_div(problem.m, tokens));
}

}  // namespace nybble::impl::cuda
