// What the warps in a CTA of the GEMM share: the form that was compiled, their CTA tiles and the pipeline.
#pragma once

#include "cuda/common/pipeline.cuh"
#include "cuda/common/work_queue.cuh"
#include "cuda/gemm/call.hpp"
#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/shared_memory.cuh"
#include "cuda/ptx/sm90.cuh"

namespace nybble::impl::cuda {

// GroupType is one of a codec's: see dequant/codec.cuh. With OneGroup, no group ends inside a chunk.
template <int Shape, class GroupType, bool OneGroup>
struct GemmForm {
  using Group = GroupType;
  using Codec = typename Group::Codec;
  using Codes = typename Codec::Codes;
  using Operand = typename Group::Operand;
  static constexpr Family family = Codec::family;
  static constexpr bool one_group = OneGroup;
  static constexpr bool wgmma = gemm_shapes[Shape].wgmma;
  static constexpr bool f32_x = gemm_shapes[Shape].f32_x();
  static constexpr bool fp8 = gemm_shapes[Shape].fp8();  // weights are then dequantized to f16, and rounded again
  static constexpr int block_m = gemm_shapes[Shape].block_m;
  static constexpr int block_tokens = gemm_shapes[Shape].block_tokens();
  static constexpr int tiles = gemm_shapes[Shape].warp_tiles;
  static constexpr int warpgroup_strips = gemm_shapes[Shape].warpgroup_strips();
  static constexpr int max_warpgroups = gemm_shapes[Shape].max_warpgroups;
  static constexpr int commit_steps = gemm_shapes[Shape].commit_steps;
  static constexpr int producer_registers = gemm_shapes[Shape].producer_registers;
  static constexpr bool triggers_pdl_early = gemm_shapes[Shape].triggers_pdl_early();
  static constexpr int width_step = gemm_shapes[Shape].width_step;
  static constexpr int least_width = gemm_shapes[Shape].least_width(Codes::bits);
  static constexpr int registers = gemm_shapes[Shape].registers;

  static constexpr bool takes_dense = gemm_shapes[Shape].takes_dense();
  static constexpr bool takes_sorted = gemm_shapes[Shape].takes_sorted();

  __device__ static bool is_sorted(const GemmCall& call) {
    return takes_sorted && (!takes_dense || call.batches.are_sorted());
  }
  __device__ static bool splits_in_cluster(const GemmCall& call) {
    return takes_dense && ptx::has_clusters && call.plan.reduction == Reduction::cluster;
  }

  // A sorted product does not split K.
  __device__ static int first_chunk(const GemmCall& call) {
    return takes_dense ? call.geometry.rank_chunks.first(blockIdx.y) : 0;
  }
  __device__ static int chunks(const GemmCall& call) {
    return takes_dense ? call.geometry.rank_chunks.size(blockIdx.y) : call.w.layout.chunks;
  }

  static constexpr int x_tiles = block_m / operand_rows;
  static constexpr int x_column_bytes = gemm_shapes[Shape].x_column_bytes();
  static constexpr int half_bytes = block_m * GemmGeometry::x_pitch;

  // A warp's results: for each tile of weights and each x tile, a lane's ResultQuad.
  using Sums = float[tiles][x_tiles][4];
};

template <class Form>
__device__ WorkItem dense_item(const GemmCall& call, unsigned index) {
  constexpr unsigned group_m_blocks = GemmGeometry::raster_group_rows / Form::block_m;
  const unsigned first_m_block = index / (call.plan.n_blocks * group_m_blocks) * group_m_blocks;
  const unsigned in_group = index - first_m_block * call.plan.n_blocks;
  const unsigned width = min(group_m_blocks, call.geometry.m_blocks - first_m_block);
  return WorkItem::of(
      dense_batch(first_m_block + in_group % width, call.geometry.block_tokens, static_cast<int>(call.x.rows)),
      in_group / width);
}

template <class Form>
struct CtaTile {
  __device__ CtaTile(const GemmCall& call, const WorkItem& item)
      : warpgroup_tiles(call.geometry.n_block_parts.size(item.n_block)),
        first_strip(call.geometry.n_block_parts.first(item.n_block) * Form::warpgroup_strips),
        strips(min(warpgroup_tiles * Form::warpgroup_strips, call.w.layout.strips - first_strip)),
        expert(item.expert),
        first_token(item.first_token),
        tokens(item.tokens) {}

  int warpgroup_tiles;
  int first_strip;
  int strips;
  int expert;
  int first_token;
  int tokens;
};

// A consumer thread's place. It is worked out wherever it is needed, in a way that the compiler cannot lift out of
// the loop over CTA tiles: the main loop has no registers to spare for keeping what follows from it.
struct Place {
  __device__ Place() : thread(__shfl_xor_sync(~0U, threadIdx.x - warpgroup_threads, 0)) {}

  __device__ unsigned warp() const { return thread / warp_lanes; }
  __device__ unsigned lane() const { return thread % warp_lanes; }

  // The first of the lane's two rows in one of its warp's tiles.
  template <class Form>
  __device__ unsigned row(const CtaTile<Form>& cta_tile, int tile) const {
    return cta_tile.first_strip * strip_rows + (warp() * Form::tiles + tile) * tile_rows + lane() / 4 * 2;
  }

  unsigned thread;
};

// The grid is (clusters, split_k).
template <class Form, class Visit>
__device__ void for_each_dense_item(const GemmCall& call, const Visit& visit) {
#pragma unroll 1
  for (unsigned index = blockIdx.x; index < call.geometry.cta_tiles; index += gridDim.x)
    visit(dense_item<Form>(call, index));
}

// L1 may still hold a blob that has since been rewritten. Before sm_90, the kernels have no register for the choice.
__device__ inline bool tail_goes_through_l1(const Weights& w) { return ptx::is_sm90_or_later && w.unchanged; }

__device__ inline Pipeline pipeline_of(const GemmCall& call, ptx::SharedAddress shared, int stage = 0) {
  return {shared + call.geometry.barriers_offset, shared, call.plan.stages, call.geometry.stage_bytes, stage};
}

// Where in a stage a row of x has one of its 16-byte units, of which FP8 has only the first eight.
template <class Form>
__device__ int x_offset(int row, int unit) {
  return unit / 8 * Form::half_bytes + row * GemmGeometry::x_pitch + ((unit ^ row) & 7) * copy_bytes;
}

}  // namespace nybble::impl::cuda
