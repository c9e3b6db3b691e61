// The tensor-core kernel for many tokens, where the time is that of the arithmetic, or of bringing x from L2.
//
// A block has two kinds of warpgroup, around a ring of stages in shared memory:
//
//   the first   copies weights and x                       producer.cuh
//   the rest    each decode a panel and multiply it by x   dequantizer.cuh, consumer.cuh
//
// Then a cluster adds up its sums (split_k.cuh), and they become y (epilogue.cuh). plan/gemm_plan.hpp says who
// takes what.
#pragma once

#include "cuda/common/blob_guard.cuh"
#include "cuda/gemm/consumer.cuh"
#include "cuda/gemm/epilogue.cuh"
#include "cuda/gemm/producer.cuh"
#include "cuda/gemm/split_k.cuh"
#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/mbarrier.cuh"
#include "cuda/ptx/warp.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace nybble::impl::cuda {

extern __shared__ __align__(GemmGeometry::swizzle_bytes) std::byte gemm_memory[];

__device__ inline ptx::SharedAddress note_of(const GemmCall& call, const Place& place) {
  return ptx::shared_address(gemm_memory) + call.geometry.barriers_offset + notes_offset + place.warp() * 4;
}

// For the epilogue's bias. The main loop has no register to spare for keeping the expert.
template <class Form>
__device__ void note_expert(const GemmCall& call, const Patch<Form>& patch) {
  if (call.epilogue.bias.data == nullptr) return;
  const Place place;
  __syncwarp();
  if (place.lane() == 0) ptx::store_word(note_of(call, place), patch.expert);
  __syncwarp();
}

template <class Form>
__device__ void multiply_patch(const GemmCall& call, const Patch<Form>& patch, ptx::SharedAddress shared, Ring& ring) {
  const bool splits = ptx::has_hopper_features && call.plan.split > 1;
  note_expert(call, patch);
  const Place before;
  // A smaller band leaves a warpgroup with nothing to do but keep its place in the ring.
  if (ptx::pinned(before.warp()) >= patch.panels * warpgroup_warps) {
#pragma unroll 1
    for (int left = chunks_of_block(call); left > 0; --left, ring.advance()) {
      ring.wait_until_landed();
      ring.emptied().arrive();
    }
    if (splits) ptx::sync_cluster();
    return;
  }

  RowFactors<Form> factors[Form::tiles];
#pragma unroll
  for (int t = 0; t < Form::tiles; ++t) factors[t] = {call.w, patch.expert, before.row(patch, t)};
  typename Form::Sums sums = {};
  GemmMultiplier<Form>(call, patch, before, factors, shared).run(ring, sums);

  const Place place;
  const int expert = call.epilogue.bias.data != nullptr ? ptx::load_word(note_of(call, place)) : 0;
  int first_token = patch.first_token;
  int tokens = patch.tokens;
  if (splits) {
    const GemmReducer<Form> reducer(call, patch, shared);
    ptx::sync_cluster();
    reducer.exchange(place.thread, sums);
    first_token += reducer.first_token();
    tokens = min(tokens - reducer.first_token(), reducer.tokens());
  }
#pragma unroll
  for (int t = 0; t < Form::tiles; ++t) {
    const float2 units = factors[t].settle(sums[t], call.epilogue.alpha);
    TileWriter<Form>(call, expert, place.row(patch, t), units, first_token, tokens, place.lane()).write(sums[t]);
  }
}

// A kernel that the GPU being compiled for cannot run is left empty.
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
template <class Form>
inline constexpr bool is_built = true;
#elif __CUDA_ARCH__ >= 800
template <class Form>
inline constexpr bool is_built = !Form::wgmma;
#else
template <class Form>
inline constexpr bool is_built = false;
#endif

template <class Form>
__global__ void __maxnreg__(Form::registers) gemm_kernel(const __grid_constant__ GemmCall call) {
  if constexpr (is_built<Form>) {
    // Taking registers waits until the copier has given as many, so a kernel must be launched with all of its own.
    constexpr int copier_registers = Form::copier_registers;
    constexpr bool shifts_registers = copier_registers != 0;
    constexpr int multiplier_registers = Form::registers + (Form::registers - copier_registers) / Form::max_warpgroups;

    const ptx::SharedAddress shared = ptx::pinned(ptx::shared_address(gemm_memory));
    const int warp = ptx::pinned(threadIdx.x / warp_lanes);
    const int lane = threadIdx.x % warp_lanes;
    const int warps = blockDim.x / warp_lanes;
    const bool splits = ptx::has_hopper_features && call.plan.split > 1;
    const GemmCopier<Form> copier(call, shared);
    if (lane == 0) {
      copier.init_ring(warp, warps);
      if (splits && warp == warps - 1) GemmReducer<Form>(call, {call, blockIdx.x}, shared).init_barrier();
      ptx::publish_barriers();
    }
    wait_for_blob(call.w, [&] {
      if (warp == 0 && ptx::elect_one()) copier.prefetch_weights();
    });
    __syncthreads();

    if (warp < warpgroup_warps) {
      if constexpr (shifts_registers) ptx::lower_registers<copier_registers>();
      copier.run(warp, lane);
      StampCheck(call.w, warp == warpgroup_warps - 1).require(Form::Operand::is_f16 && call.w.close_scales);
      if (splits) ptx::sync_cluster();
    } else {
      if constexpr (shifts_registers) ptx::raise_registers<multiplier_registers>();
      SharedLookups::fill<typename Form::Operand, Form::family>(call.w, shared + call.geometry.lookups_offset,
                                                                threadIdx.x - warpgroup_threads,
                                                                blockDim.x - warpgroup_threads);
      Ring ring = ring_of(call, shared);
      for_each_patch<Form>(call, [&](const Patch<Form>& patch) { multiply_patch(call, patch, shared, ring); });
    }
  }
}

template <int Shape>
GemmKernels instantiate_gemm() {
  const auto any_groups = []<class Group>(Group) { return gemm_kernel<GemmForm<Shape, Group, false>>; };
  const auto by_size = [=]<class Group>(Group group) {
    return GemmKernels::BySize{gemm_kernel<GemmForm<Shape, Group, true>>, any_groups(group)};
  };
  if constexpr (gemm_shapes[Shape].f32_x) {
    return {.zero_point = {by_size(ExactLevels<BF16>{})},
            .offset = {any_groups(ExactOffsets<BF16>{})},
            .table = {any_groups(ExactTable<BF16>{})}};
  } else {
    GemmKernels kernels{.zero_point = {by_size(ScaledLevels<BF16>{}), by_size(ScaledLevels<F16>{})},
                        .fused_scales = {by_size(ScaledCodes<BF16>{})},
                        .offset = {any_groups(ScaledOffsets<BF16>{}), any_groups(ScaledOffsets<F16>{})},
                        .table = {any_groups(ScaledTable<BF16>{}), any_groups(ScaledTable<F16>{})}};
    // The bits are the same either way, so f16 has it only where decoding is a large share of the time.
    if constexpr (gemm_shapes[Shape].wgmma && gemm_shapes[Shape].slab_rows <= 128) {
      kernels.fused_scales[1] = by_size(ScaledCodes<F16>{});
    }
    return kernels;
  }
}

}  // namespace nybble::impl::cuda
