// What the warps in a block of the GEMM kernel share: the form that was compiled, their patches and the ring.
#pragma once

#include "cuda/common/pipeline.cuh"
#include "cuda/gemm/call.hpp"
#include "cuda/ptx/shared_memory.cuh"

namespace nybble::impl::cuda {

// GroupType is one of groups.cuh. With OneGroup, no group ends inside a chunk.
template <int Shape, class GroupType, bool OneGroup>
struct GemmForm {
  using Group = GroupType;
  using Operand = typename Group::Operand;
  static constexpr Family family = Group::family;
  static constexpr bool one_group = OneGroup;
  static constexpr bool wgmma = gemm_shapes[Shape].wgmma;
  static constexpr bool f32_x = gemm_shapes[Shape].f32_x;
  static constexpr int slab_rows = gemm_shapes[Shape].slab_rows;
  static constexpr int slab_tokens = gemm_shapes[Shape].slab_tokens();
  static constexpr int tiles = gemm_shapes[Shape].warp_tiles;
  static constexpr int panel_strips = gemm_shapes[Shape].panel_strips();
  static constexpr int max_warpgroups = gemm_shapes[Shape].max_warpgroups;
  static constexpr int batch_steps = gemm_shapes[Shape].batch_steps;
  static constexpr int copier_registers = gemm_shapes[Shape].copier_registers;
  static constexpr bool admits_next_early = gemm_shapes[Shape].admits_next_early();
  static constexpr int registers = gemm_shapes[Shape].registers;

  static constexpr int pieces = slab_rows / operand_rows;
  static constexpr int half_bytes = slab_rows * GemmGeometry::x_pitch;

  // A warp's results: for each tile and each piece of eight x rows, a lane's ResultQuad.
  using Sums = float[tiles][pieces][4];
};

template <class Form>
struct Patch {
  __device__ Patch(const GemmCall& call, unsigned index) {
    // A routed product goes slab by slab, so that its empty ones come last.
    const unsigned section_slabs = call.batches.table != nullptr ? 1 : GemmGeometry::section_rows / Form::slab_rows;
    const unsigned first_slab = index / (call.plan.bands * section_slabs) * section_slabs;
    const unsigned in_section = index - first_slab * call.plan.bands;
    const unsigned width = min(section_slabs, call.geometry.slabs - first_slab);
    const int band = in_section / width;
    panels = call.geometry.band_panels.size(band);
    first_strip = call.geometry.band_panels.first(band) * Form::panel_strips;
    strips = min(panels * Form::panel_strips, call.w.layout.strips - first_strip);
    const Batch batch = batch_at(call.batches, first_slab + in_section % width, call.geometry.slab_tokens,
                                 static_cast<int>(call.x.rows));
    expert = batch.expert;
    first_token = batch.first_token;
    tokens = batch.tokens;
  }

  int panels;
  int first_strip;
  int strips;
  int expert;
  int first_token;
  int tokens;
};

// A multiplying thread's place. It is worked out wherever it is needed, in a way that the compiler cannot lift out of
// the loop over patches: the main loop has no registers to spare for keeping what follows from it.
struct Place {
  __device__ Place() : thread(__shfl_xor_sync(~0U, threadIdx.x - warpgroup_threads, 0)) {}

  __device__ unsigned warp() const { return thread / warp_lanes; }
  __device__ unsigned lane() const { return thread % warp_lanes; }

  // The first of the lane's two rows in one of its warp's tiles.
  template <class Form>
  __device__ unsigned row(const Patch<Form>& patch, int tile) const {
    return patch.first_strip * strip_rows + (warp() * Form::tiles + tile) * tile_rows + lane() / 4 * 2;
  }

  unsigned thread;
};

// The grid is (clusters, split).
template <class Form, class Visit>
__device__ void for_each_patch(const GemmCall& call, const Visit& visit) {
#pragma unroll 1
  for (int index = blockIdx.x; index < call.geometry.patches; index += gridDim.x) {
    const Patch<Form> patch(call, index);
    if (patch.tokens == 0) break;
    visit(patch);
  }
}

__device__ inline int first_chunk_of_block(const GemmCall& call) { return call.geometry.rank_chunks.first(blockIdx.y); }
__device__ inline int chunks_of_block(const GemmCall& call) { return call.geometry.rank_chunks.size(blockIdx.y); }

__device__ inline Ring ring_of(const GemmCall& call, ptx::SharedAddress shared, int stage = 0) {
  return {shared + call.geometry.barriers_offset, shared, call.plan.stages, call.geometry.stage_bytes, stage};
}

// Where in a stage a row of x has one of its sixteen 16-byte units.
template <class Form>
__device__ int x_offset(int row, int unit) {
  return unit / 8 * Form::half_bytes + row * GemmGeometry::x_pitch + ((unit ^ row) & 7) * copy_bytes;
}

}  // namespace nybble::impl::cuda
