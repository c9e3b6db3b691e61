// How the GEMV divides a product, and its shared memory. The planner and the kernel both work from this.
//
// N is cut into N blocks of `cta_strips` strips. The CTAs of a cluster share an N block, and cut its K into `split_k`
// slices. Within a CTA each consumer warp takes one strip, and one of every `k_warps` chunks:
//
//             chunk 0   chunk 1   chunk 2   chunk 3  |  chunk 4 ...
//   strip 0   warp 0    warp 1    warp 0    warp 1   |  the cluster's      cta_strips = 2
//   strip 1   warp 2    warp 3    warp 2    warp 3   |  next CTA           k_warps = 2
//
// `split_k` and `k_warps` fix the order of every sum. The other settings change the speed, but no bit of the result.
//
// Without clusters, the CTAs take single chunks in turn, as the warps would, and their sums meet in scratch. So
// `split_k` = 4 with one k warp gives the bits of `k_warps` = 4 in one CTA, which needs no scratch.
#pragma once

#include <bit>

#include "cuda/layout/layout.hpp"
#include "cuda/layout/limits.hpp"

namespace nybble::impl::cuda {

inline constexpr int max_consumer_warps = 8;
inline constexpr int gemv_ctas_per_sm = 2;
inline constexpr int max_cta_warps = 10;
inline constexpr int gemv_registers = 96;  // of a thread, in two such CTAs

// A kernel without PDL and with no more CTAs than SMs has a whole SM for each. It needs more producers to fill that.
inline constexpr int max_lone_cta_warps = 16;
inline constexpr int max_weight_warps = 4;

// In a CTA that spreads, the warps that stay to the end must lie evenly on the SM's four schedulers.
inline constexpr int spread_x_warps = 3;

// The steps after which the kernel scales its sums.
constexpr int sum_steps(const Layout& layout) {
  const int steps = layout.groups.steps;
  if (layout.code_bits > 4) {
    // These have kernels only for the sizes of group that files have, and one for any.
    if (layout.code_bits == 5) return 2;
    if (layout.codec_family() == Family::offset) return steps % 4 == 0 ? 4 : 1;
    return layout.code_bits == 6 ? 1 : steps % chunk_steps == 0 ? chunk_steps : std::gcd(steps, 2);
  }
  if (layout.is_float4()) return layout.e4m3_subscales ? chunk_steps : 2;
  if (layout.family != Family::zero_point) return std::gcd(steps, layout.family == Family::offset ? chunk_steps : 2);
  return layout.groups.drifts() ? 1 : std::min(steps, chunk_steps);
}

struct GemvPlan {
  int tokens = 0;   // in one pass over the weights; a larger M takes more passes
  int split_k = 0;  // a power of two, and at most the chunks in K
  int cta_strips = 0;
  int k_warps = 0;       // a power of two
  int stage_chunks = 0;  // a multiple of `k_warps`
  int stages = 0;
  int window = 0;        // the most stages of weights in flight
  int weight_warps = 0;  // 1 with TMA
  int x_warps = 0;
  int prepare_x = 0;                // 1: an x that cannot be copied is first gathered into scratch
  bool gather_x = false;            // or else in every CTA
  bool in_scratch = false;          // the K slices are added up there, and a stage is one chunk
  bool is_queued = false;           // for a sorted product: see gemv/queued_kernel.cuh
  bool tma_x = false;               // a stage's x is one TMA copy
  bool spreads = false;             // one CTA on each SM: see common/spread.cuh
  bool triggers_pdl_early = false;  // at its own start, and not near its end
  int shared_bytes = 0;             // may be more than is used, to hold the number of CTAs on an SM
};

// Shared memory holds the barriers, the warps' sums, any lookups and then the stages, each `stage_chunks` of K:
//
//   weights   [strip of the N block][chunk]
//   x         [row][column]               rows 16 bytes longer than their data, so that ldmatrix meets no bank twice
struct GemvGeometry {
  static constexpr int x_chunk_bytes = chunk_columns * 2;
  static constexpr int pair_sums_bytes = tile_rows * 2 * sizeof(float);

  constexpr GemvGeometry(const Layout& layout, DType x_type, const GemvPlan& plan)
      : strip_bytes(layout.strip_bytes()),
        n_blocks(ceil_div(layout.strips, plan.cta_strips)),
        slice_chunks(ceil_div(layout.chunks, plan.split_k)),
        last_stage_chunks(plan.stage_chunks != 0 ? (slice_chunks - 1) % plan.stage_chunks + 1 : 0),
        split_k_bits(std::countr_zero(static_cast<unsigned>(plan.split_k))),
        k_warp_bits(std::countr_zero(static_cast<unsigned>(plan.k_warps))),
        cta_stride(plan.in_scratch ? plan.split_k : 1),
        warp_stride(cta_stride * plan.k_warps),
        consumer_warps(plan.cta_strips * plan.k_warps),
        producer_warps(plan.weight_warps + plan.x_warps),
        warps(producer_warps + (plan.spreads ? max_consumer_warps : consumer_warps)),
        x_rows(plan.tokens * x_rows_per_token(x_type)),
        pair_bits(static_cast<int>(std::bit_width(static_cast<unsigned>(x_rows - 1) / 2))),
        tile_sums_bytes(ceil_div(x_rows, 2) * pair_sums_bytes),
        source_bytes(ceil_div(plan.cta_strips * strip_tiles, plan.split_k) * tile_sums_bytes),
        sums_bytes(plan.in_scratch ? 0 : plan.split_k * plan.k_warps * source_bytes),
        lookups_offset(barrier_bytes + (plan.is_queued ? 2 : 1) * sums_bytes),
        stages_offset(lookups_offset + lookup_bytes(layout)),
        strip_pitch(plan.stage_chunks * layout.chunk_bytes),
        x_offset(round_up(plan.cta_strips * strip_pitch, 128)),
        x_pitch(plan.stage_chunks * x_chunk_bytes + 16),
        stage_bytes(round_up(x_offset + (x_rows > operand_rows ? max_x_rows : x_rows) * x_pitch, 128)),
        used_bytes(stages_offset + plan.stages * stage_bytes) {}

  int64_t strip_bytes;
  int n_blocks;
  int slice_chunks;  // in the longest
  int last_stage_chunks;
  int split_k_bits;
  int k_warp_bits;
  int cta_stride;  // from one of its chunks to the next
  int warp_stride;
  int consumer_warps;
  int producer_warps;
  int warps;
  int x_rows;
  int pair_bits;  // these four are for gemv/split_k.cuh
  int tile_sums_bytes;
  int source_bytes;
  int sums_bytes;
  int lookups_offset;
  int stages_offset;
  int strip_pitch;
  int x_offset;
  int x_pitch;
  int stage_bytes;
  int used_bytes;
};

}  // namespace nybble::impl::cuda
