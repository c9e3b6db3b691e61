// The time is that of the busiest SM, or of reading the weights from memory. The constants are in clocks,
// and were fitted on an H100 to forced plans of 119 layer shapes at M = 17 to 512, some also between other kernels, and
// of fewer for small groups and for mma.sync. Those for f32 x and for gathering are estimates.
#include "cuda/plan/gemm_model.hpp"

#include <algorithm>

#include "cuda/plan/gemm_planner.hpp"
#include "cuda/plan/model.hpp"

namespace nybble::impl::cuda {
namespace {

// One tile and one step. The tensor cores also do the 16-bit arithmetic of dequantizing, so the two add up.
struct StepClocks {
  float per_x_row;
  float dequantizing;
  float loading = 0;  // for each row of x, shared by a warp's tiles

  float of(const GemmShape& shape) const {
    return (per_x_row + loading / real(shape.warp_tiles)) * real(shape.block_m) + dequantizing;
  }
};

struct Loop {
  StepClocks shared;  // where other warps of the scheduler hide a warp's latencies
  StepClocks alone;
};

constexpr Loop wgmma_loop{{0.5F, 24}, {0.04F, 66.5F}};
constexpr Loop mma_loop{{0.85F, 22, 0.13F}, {0.33F, 59}};

// What a step costs beyond that, where groups end inside chunks.
struct SmallGroups {
  float shared;
  float alone;
};

// By family.
constexpr std::array<SmallGroups, 3> small_groups{{{2, 19}, {8, 45}, {3, 43}}};
constexpr float odd_groups = 6;
constexpr float fused_scale_saving = 4;     // for bf16 without zero points
constexpr float cp_async_slowdown = 1.12F;  // without TMA copies

constexpr float read_efficiency = 0.9F;
constexpr float copy_bytes_per_clock = 47;  // into one SM
constexpr float copy_share = 0.085F;        // of their time that copies cost even where they are hidden
constexpr float stage_latency = 1300;       // from emptying a stage until it is full again

// For each wave of CTA tiles, and for each unit of results: 64 outputs of one x row.
constexpr float wave_clocks = 1410;
constexpr float store_clocks_per_unit = 1.2F;
constexpr float exchange_clocks = 690;
constexpr float exchange_clocks_per_rank = 157;
constexpr float exchange_clocks_per_unit = 3.9F;
constexpr float exchange_clocks_per_unit_and_rank = 2.9F;

constexpr float launch_clocks = 440;
constexpr float no_room_clocks = 1220;  // where the next kernel cannot start beside this one

// Where it can, two of its CTAs may land on one SM. That is likelier after a product of another shape,
// with large clusters, and where the next kernel is triggered late on a GPU that has no idle SM.
constexpr float uneven_placement = 0.17F;
constexpr float uneven_placement_of_clusters = 0.076F;
constexpr float uneven_placement_when_full = 0.126F;

// CTAs that share an SM fetch x twice, and a routed product's last CTA tiles fall on them unevenly.
constexpr float routed_sharing_slowdown = 1.03F;

constexpr float gather_clocks_per_token = 150;  // of a chunk: a round trip to L2 for every six
constexpr float prepared_elements_per_clock = 400;

// What falls to the busiest SM.
struct Load {
  Load(const GemmPlan& plan, const GemmGeometry& geometry, const Gpu& gpu) {
    const int wave = clusters_at_once(gpu, plan.split_k, plan.ctas_per_sm);
    waves = ceil_div(geometry.cta_tiles, wave);
    int in_last_wave = 1;
    while (clusters_at_once(gpu, plan.split_k, in_last_wave) < geometry.cta_tiles - (waves - 1) * wave) ++in_last_wave;
    cta_tiles = (waves - 1) * plan.ctas_per_sm + in_last_wave;
    const int larger =
        ceil_div(geometry.n_block_parts.larger_parts * geometry.m_blocks, clusters_at_once(gpu, plan.split_k));
    warpgroup_tiles = real(cta_tiles) * real(geometry.n_block_parts.smallest) + real(std::min(cta_tiles, larger));
  }

  int waves;
  int cta_tiles;
  float warpgroup_tiles;
};

// For each step. With f32 x a small group's sums are scaled, and an offset takes a product of its own.
float scaling_clocks(const GemmShape& shape, const Problem& problem) {
  const Layout& layout = problem.layout;
  const bool fused = problem.x_type == DType::bf16 && layout.family == Family::zero_point && !layout.has_zeros;
  const float saving = fused ? fused_scale_saving : 0;
  if (is_one_group(layout)) return -saving;
  const float per_x_row = !shape.f32_x ? 0 : layout.family == Family::offset ? 1.5F : 0.5F;
  return (layout.groups.steps % 2 == 1 ? odd_groups : 0) + per_x_row * real(shape.block_m) - saving;
}

float clocks_per_chunk(const GemmPlan& plan, const Load& load, const Problem& problem, float block_tokens,
                       const Gpu& gpu) {
  const Layout& layout = problem.layout;
  const GemmShape& shape = gemm_shapes[plan.shape];
  const Loop& loop = shape.wgmma ? wgmma_loop : mma_loop;
  const float steps = real(chunk_steps * shape.warp_tiles) * (has_tma(gpu.arch) ? 1 : cp_async_slowdown);
  const SmallGroups groups = is_one_group(layout) ? SmallGroups{} : small_groups[static_cast<size_t>(layout.family)];
  const float multiplying =
      load.warpgroup_tiles * steps * (loop.shared.of(shape) + groups.shared + scaling_clocks(shape, problem));
  const float waiting =
      real(load.waves) * steps * (loop.alone.of(shape) + groups.alone + scaling_clocks(shape, problem));

  const float x_bytes = real(load.cta_tiles) * block_tokens * chunk_columns * (shape.f32_x ? 4.0F : 2.0F);
  const float copying =
      (x_bytes + load.warpgroup_tiles * real(shape.warpgroup_strips() * layout.chunk_bytes)) / copy_bytes_per_clock;
  const float refilling = real(load.waves) * stage_latency / real(plan.stages - 1);
  const float gathering = plan.gather_x ? real(load.waves) * block_tokens * gather_clocks_per_token : 0;
  return overlapped(multiplying, waiting, copying, refilling, gathering) + copy_share * copying;
}

float ending_clocks(const GemmPlan& plan, const Load& load) {
  const float units = load.warpgroup_tiles * real(plan.warp_tiles * plan.block_m);
  const float storing = real(load.waves) * wave_clocks + units * store_clocks_per_unit;
  if (plan.split_k == 1) return storing;
  return storing + real(load.waves) * (exchange_clocks + real(plan.split_k) * exchange_clocks_per_rank) +
         units * (exchange_clocks_per_unit + real(plan.split_k) * exchange_clocks_per_unit_and_rank);
}

float placement_slowdown(const GemmPlan& plan, const GemmGeometry& geometry, const Load& load, const Gpu& gpu) {
  const bool full = geometry.cta_tiles * plan.split_k > load.cta_tiles * (gpu.sms - 4);
  return 1 + uneven_placement + (plan.split_k > 2 ? uneven_placement_of_clusters : 0) +
         (full && !gemm_shapes[plan.shape].triggers_pdl_early() ? uneven_placement_when_full : 0);
}

}  // namespace

float estimate_clocks(const GemmPlan& plan, const Problem& problem, const Gpu& gpu) {
  const Layout& layout = problem.layout;
  const int64_t tokens = modelled_tokens(plan, problem);
  const GemmGeometry geometry(layout, tokens, plan);
  const Load load(plan, geometry, gpu);

  const float memory =
      real(problem.matrices_read()) * real(layout.bytes()) / (read_efficiency * real(gpu.memory_bytes_per_clock));
  const float loop =
      real(geometry.rank_chunks.size(0)) * clocks_per_chunk(plan, load, problem, real(geometry.block_tokens), gpu);
  const bool overlaps_next = has_pdl(gpu.arch) && load.cta_tiles < plan.ctas_per_sm;
  const float preparing = preparing_clocks + real(tokens * layout.columns) / prepared_elements_per_clock;
  const float launch = overlapped(memory, loop * (overlaps_next ? placement_slowdown(plan, geometry, load, gpu) : 1)) +
                       ending_clocks(plan, load) + launch_clocks + (overlaps_next ? 0 : no_room_clocks) +
                       (plan.prepare_x != 0 ? preparing : 0);
  if (problem.experts != 0) return launch * (plan.ctas_per_sm > 1 ? routed_sharing_slowdown : 1);
  return launch * real(ceil_div(problem.m, tokens));
}

}  // namespace nybble::impl::cuda
