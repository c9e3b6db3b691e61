// What the warps in a CTA of the GEMV share: the call, their part of it, and the pipeline.
#pragma once

#include <cuda.h>

#include "core/operation.hpp"
#include "cuda/common/add_slices.hpp"
#include "cuda/common/batches.hpp"
#include "cuda/common/pipeline.cuh"
#include "cuda/plan/gemv_plan.hpp"
#include "cuda/ptx/pdl.cuh"
#include "cuda/ptx/shared_memory.cuh"

namespace nybble::impl::cuda {

struct GemvCall {
  Weights w;
  GemvPlan plan;
  GemvGeometry geometry;
  bool uses_tma;
  View x;
  Epilogue epilogue;
  Batches batches;
  SliceSums slices;
  CUtensorMap x_tensor_map;  // only for TMA copies of x
};

__device__ inline Batch batch_of_cta(const GemvCall& call) {
  const Batches& batches = call.batches;
  if (__builtin_expect(batches.lone.ids == nullptr, 1)) {
    return batch_at(batches, blockIdx.y, call.plan.tokens, static_cast<int>(call.x.rows));
  }
  if (batches.follows_router) ptx::pdl_wait();
  const int id = __ldcg(batches.lone.ids + blockIdx.y);
  return {id, static_cast<int>(blockIdx.y), batches.lone.exists(id) ? 1 : 0};
}

// The grid is (n_blocks * split_k, passes).
struct CtaWork {
  __device__ CtaWork(const GemvCall& call, const Batch& batch)
      : rank(blockIdx.x & (call.plan.split_k - 1)),
        first_strip((blockIdx.x >> call.geometry.split_k_bits) * call.plan.cta_strips),
        strips(min(call.plan.cta_strips, call.w.layout.strips - first_strip)),
        first_chunk(call.plan.in_scratch ? rank : rank * call.w.layout.chunks >> call.geometry.split_k_bits),
        chunks(call.plan.in_scratch ? ((call.w.layout.chunks - rank - 1) >> call.geometry.split_k_bits) + 1
                                    : ((rank + 1) * call.w.layout.chunks >> call.geometry.split_k_bits) - first_chunk),
        expert(batch.expert),
        first_token(batch.first_token),
        tokens(batch.tokens),
        x_rows(tokens * x_rows_per_token(call.x.dtype)) {}

  int rank;
  int first_strip;
  int strips;
  int first_chunk;
  int chunks;
  int expert;
  int first_token;
  int tokens;
  int x_rows;
};

__device__ inline void note_batch(const CtaWork& work, ptx::SharedAddress shared) {
  ptx::store_two_words(shared + notes_offset, work.expert, work.first_token);
  ptx::store_word(shared + notes_offset + 8, work.tokens);
}

__device__ inline Batch recall_batch(ptx::SharedAddress shared) {
  uint32_t words[4];
  ptx::load_words(words, shared + notes_offset);
  return {static_cast<int>(words[0]), static_cast<int>(words[1]), static_cast<int>(words[2])};
}

// A consumer warp's part of that.
struct WarpWork {
  __device__ WarpWork(const GemvCall& call, int warp)
      : strip((warp - call.geometry.producer_warps) >> call.geometry.k_warp_bits),
        k_warp((warp - call.geometry.producer_warps) & (call.plan.k_warps - 1)) {}

  int strip;  // of the N block
  int k_warp;
};

__device__ inline Pipeline pipeline_of(const GemvCall& call, ptx::SharedAddress shared, int stage = 0) {
  return {shared, shared + call.geometry.stages_offset, call.plan.stages, call.geometry.stage_bytes, stage};
}

}  // namespace nybble::impl::cuda
