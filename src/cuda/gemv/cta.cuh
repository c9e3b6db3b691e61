// What the warps in a CTA of the GEMV share: the call, their part of it, and the pipeline.
#pragma once

#include <cuda.h>

#include "core/operation.hpp"
#include "cuda/common/add_slices.hpp"
#include "cuda/common/batches.hpp"
#include "cuda/common/pipeline.cuh"
#include "cuda/common/work_queue.cuh"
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

// The grid is (n_blocks * split_k, passes).
__device__ inline WorkItem item_of_cta(const GemvCall& call) {
  const Batches& batches = call.batches;
  const int n_block = blockIdx.x >> call.geometry.split_k_bits;
  if (__builtin_expect(batches.lone.data == nullptr, 1))
    return WorkItem::of(dense_batch(blockIdx.y, call.plan.tokens, static_cast<int>(call.x.rows)), n_block);
  if (batches.are_new) ptx::pdl_wait();
  const int expert = batches.lone.expert_of(blockIdx.y);
  return WorkItem::of({expert, static_cast<int>(blockIdx.y), expert >= 0 ? 1 : 0}, n_block);
}

struct CtaWork {
  __device__ CtaWork(const GemvCall& call, const WorkItem& item)
      : rank(blockIdx.x & (call.plan.split_k - 1)),
        first_strip(item.n_block * call.plan.cta_strips),
        strips(min(call.plan.cta_strips, call.w.layout.strips - first_strip)),
        first_chunk(call.plan.in_scratch ? rank : rank * call.w.layout.chunks >> call.geometry.split_k_bits),
        chunks(call.plan.in_scratch ? ((call.w.layout.chunks - rank - 1) >> call.geometry.split_k_bits) + 1
                                    : ((rank + 1) * call.w.layout.chunks >> call.geometry.split_k_bits) - first_chunk),
        expert(item.expert),
        first_token(item.first_token),
        tokens(item.tokens),
        x_rows(tokens * x_rows_per_token(call.x.dtype)),
        turn(item.turn) {}

  // For a kernel that never splits K, so that the compiler knows.
  __device__ static CtaWork with_all_of_k(const GemvCall& call, const WorkItem& item) {
    CtaWork work(call, item);
    work.rank = work.first_chunk = 0;
    work.chunks = call.w.layout.chunks;
    return work;
  }

  int rank;
  int first_strip;
  int strips;
  int first_chunk;
  int chunks;
  int expert;
  int first_token;
  int tokens;
  int x_rows;
  int turn;
};

// The main loop has no registers to spare for keeping the CTA's item. The rest of it follows from the grid.
__device__ inline CtaWork recall_work(const GemvCall& call, ptx::SharedAddress shared) {
  const WorkItem item = WorkItem::load(shared + notes_offset);
  return {call, WorkItem::of({item.expert, item.first_token, item.tokens}, blockIdx.x >> call.geometry.split_k_bits)};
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
