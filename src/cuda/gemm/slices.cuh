// The GEMM's split-K where a GPU has no clusters: see common/add_slices.hpp.
//
// Without scratch, one CTA takes the slices in turn and adds them in the same order, which gives the same bits.
#pragma once

#include "cuda/gemm/cta.cuh"

namespace nybble::impl::cuda {

// For one of a warp's tiles, in which the lane's first row is `output`.
template <class Form>
__device__ void store_slice(const GemmCall& call, const CtaTile<Form>& cta_tile, int output, int lane, float2 units,
                            const float (&sums)[Form::x_tiles][4]) {
  constexpr int quad_tokens = 2 * Form::block_tokens / Form::block_m;
  const SliceSums& slices = call.slices;
  if (output >= call.w.layout.rows) return;
  if (blockIdx.y == 0 && cta_tile.first_token == 0 && lane % 4 == 0) slices.units[output / 2] = units;
  float4* to = slices.quad(blockIdx.y, cta_tile.first_token / quad_tokens + lane % 4, output / 2);
#pragma unroll
  for (int i = 0; i < Form::x_tiles; ++i, to += 4 * slices.output_pairs) {
    if ((4 * i + lane % 4) * quad_tokens < cta_tile.tokens) *to = {sums[i][0], sums[i][1], sums[i][2], sums[i][3]};
  }
}

// Adds to `sums` those of the slices before. Each thread keeps them in shared memory of its own.
template <class Form>
__device__ void add_earlier_slices(const GemmCall& call, ptx::SharedAddress shared, bool are_any, int thread,
                                   typename Form::Sums& sums) {
  ptx::SharedAddress at = shared + call.geometry.totals_offset + thread * 16;
#pragma unroll
  for (auto& of_tile : sums) {
#pragma unroll
    for (float(&quad)[4] : of_tile) {
      uint32_t earlier[4] = {};
      if (are_any) ptx::load_words(earlier, at);
#pragma unroll
      for (int i = 0; i < 4; ++i) quad[i] = __fadd_rn(__uint_as_float(earlier[i]), quad[i]);
      ptx::store_floats(at, quad);
      at += call.plan.warpgroups * warpgroup_threads * 16;
    }
  }
}

}  // namespace nybble::impl::cuda
