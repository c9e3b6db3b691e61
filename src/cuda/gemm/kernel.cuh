// The GEMM: the tensor-core kernel for many tokens, where the time is that of the arithmetic, or of bringing x from L2.
//
// A CTA has two kinds of warpgroup, around a pipeline in shared memory:
//
//   the first   produces weights and x                                      producer.cuh
//   the rest    consume: each dequantizes its weights and multiplies by x   dequantizer.cuh, consumer.cuh
//
// Then the sums of K slices are added up (split_k.cuh, slices.cuh), and they become y (epilogue.cuh).
// plan/gemm_plan.hpp says who takes what.
#pragma once

#include "cuda/common/blob_guard.cuh"
#include "cuda/common/spread.cuh"
#include "cuda/dequant/floats.cuh"
#include "cuda/dequant/offset.cuh"
#include "cuda/dequant/table.cuh"
#include "cuda/dequant/zero_point.cuh"
#include "cuda/gemm/consumer.cuh"
#include "cuda/gemm/epilogue.cuh"
#include "cuda/gemm/fp8_sums.cuh"
#include "cuda/gemm/launch.hpp"
#include "cuda/gemm/producer.cuh"
#include "cuda/gemm/slices.cuh"
#include "cuda/gemm/split_k.cuh"
#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/mbarrier.cuh"
#include "cuda/ptx/warp.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace nybble::impl::cuda {

extern __shared__ __align__(GemmGeometry::swizzle_bytes) std::byte gemm_memory[];

__device__ inline WarpNote note_of(const GemmCall& call, const Place& place) {
  return {ptx::shared_address(gemm_memory) + call.geometry.barriers_offset, place.warp()};
}

template <class Form>
__device__ void multiply_cta_tile(const GemmCall& call, const WorkItem& item, ptx::SharedAddress shared,
                                  Pipeline& pipeline) {
  const bool splits_k = Form::splits_in_cluster(call);
  const Place before;
  if constexpr (Form::takes_sorted) note_of(call, before).replace(item, before.lane());
  CtaTile<Form> cta_tile(call, item);
  // A smaller N block leaves a warpgroup with nothing to do but keep its place in the pipeline.
  if (ptx::pinned(before.warp()) >= cta_tile.warpgroup_tiles * warpgroup_warps) {
#pragma unroll 1
    for (int left = Form::chunks(call); left > 0; --left, pipeline.advance()) {
      pipeline.wait_until_full();
      pipeline.empty().arrive();
    }
    if (splits_k) ptx::sync_cluster();
    return;
  }

  RowFactors<Form> factors[Form::tiles];
#pragma unroll
  for (int t = 0; t < Form::tiles; ++t) factors[t] = {call.w, cta_tile.expert, before.row(cta_tile, t)};
  typename Form::Sums sums;
  float2 units[Form::tiles];
  const bool in_turn = !Form::wgmma && call.plan.reduction == Reduction::in_turn;
#pragma unroll 1
  for (int first = Form::first_chunk(call);;) {
    const int end = Form::takes_dense ? first + call.geometry.slice_chunks.size_from(first) : Form::chunks(call);
    with_width<Form>(Form::takes_dense ? 0 : ptx::pinned(cta_tile.tokens), [&](auto width) {
      GemmConsumer<Form, width> consumer(call, cta_tile, Form::wgmma ? before : Place(), factors, shared);
      if constexpr (Form::fp8) {
        Fp8Sums<Form, width>::run(consumer, first, end, pipeline, sums);
        const Place after;
        const int first_token = Form::takes_sorted ? note_of(call, after).recall().first_token : cta_tile.first_token;
        Fp8Sums<Form, width>::scale_tokens(pipeline.previous(), first_token, after.lane(), sums);
      } else {
        consumer.run(first, end, pipeline, sums);
      }
    });
#pragma unroll
    for (int t = 0; t < Form::tiles; ++t) units[t] = factors[t].settle(sums[t], call.epilogue.alpha);
    if (!in_turn) break;
    add_earlier_slices<Form>(call, shared, end > call.geometry.slice_chunks.size(0), Place().thread, sums);
    if (end == call.w.layout.chunks) break;
    first = end;
  }

  const Place place;
  if constexpr (Form::takes_sorted) cta_tile = {call, note_of(call, place).recall()};
  if (!Form::wgmma && call.plan.reduction == Reduction::scratch) {
#pragma unroll
    for (int t = 0; t < Form::tiles; ++t)
      store_slice(call, cta_tile, place.row(cta_tile, t), place.lane(), units[t], sums[t]);
    return;
  }
  int first_token = cta_tile.first_token;
  int tokens = cta_tile.tokens;
  if (splits_k) {
    const GemmReducer<Form> reducer(call, cta_tile, shared);
    ptx::sync_cluster();
    reducer.exchange(place.thread, sums);
    first_token += reducer.first_token();
    tokens = min(tokens - reducer.first_token(), reducer.tokens());
  }
#pragma unroll
  for (int t = 0; t < Form::tiles; ++t) {
    TileWriter<Form>(call, cta_tile.expert, place.row(cta_tile, t), units[t], first_token, tokens, place.lane())
        .write(sums[t]);
  }
}

// A kernel that the GPU being compiled for cannot run is left empty.
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
template <class Form>
inline constexpr bool is_built = Form::wgmma || hopper_has_all_paths;
#elif __CUDA_ARCH__ >= 800
template <class Form>
inline constexpr bool is_built = !Form::wgmma && (!Form::fp8 || ptx::has_fp8);
#else
template <class Form>
inline constexpr bool is_built = false;
#endif

template <class Form>
__global__ void __maxnreg__(Form::registers) gemm_kernel(const __grid_constant__ GemmCall call) {
  if constexpr (is_built<Form>) {
    // Taking registers waits until the producer has given as many, so a kernel must be launched with all of its own.
    constexpr int producer_registers = Form::producer_registers;
    constexpr bool shifts_registers = producer_registers != 0;
    constexpr int consumer_registers = Form::registers + (Form::registers - producer_registers) / Form::max_warpgroups;

    const ptx::SharedAddress shared = ptx::pinned(ptx::shared_address(gemm_memory));
    const int warp = ptx::pinned(threadIdx.x / warp_lanes);
    const int lane = threadIdx.x % warp_lanes;
    const int warps = blockDim.x / warp_lanes;
    const bool splits_k = Form::splits_in_cluster(call);
    const GemmProducer<Form> producer(call, shared);
    if (lane == 0) {
      producer.init_pipeline(warp, warps);
      if (splits_k && warp == warps - 1)
        GemmReducer<Form>(call, {call, dense_item<Form>(call, blockIdx.x)}, shared).init_barrier();
      ptx::publish_barriers();
      if (warp == warps - 1) SharedLookups::prefetch<typename Form::Codec>(call.w);
    }
    wait_for_blob(call.w, [&] {
      if (warp == 0 && ptx::elect_one()) producer.prefetch_weights();
    });
    __syncthreads();

    if (warp < warpgroup_warps) {
      if constexpr (shifts_registers) ptx::lower_registers<producer_registers>();
      producer.run(warp, lane);
      StampCheck(call.w, warp == warpgroup_warps - 1)
          .require(Form::Operand::is_f16 && !Form::fp8 && call.w.close_scales);
    } else if (warp >= (1 + call.plan.warpgroups) * warpgroup_warps) {
      hold_sm();
    } else {
      if constexpr (shifts_registers) ptx::raise_registers<consumer_registers>();
      SharedLookups::fill<typename Form::Operand, typename Form::Codec>(call.w, shared + call.geometry.lookups_offset,
                                                                        threadIdx.x - warpgroup_threads,
                                                                        call.plan.warpgroups * warpgroup_threads);
      Pipeline pipeline = pipeline_of(call, shared);
      const bool is_queued = Form::is_sorted(call);
#pragma unroll 1
      for (unsigned index = blockIdx.x; is_queued || index < call.geometry.cta_tiles; index += gridDim.x) {
        const WorkItem item = is_queued ? receive_item(pipeline) : dense_item<Form>(call, index);
        if (item.tokens == 0) break;
        multiply_cta_tile<Form>(call, item, shared, pipeline);
      }
    }
  }
}

template <int Shape>
std::vector<GemmKernel> instantiate_gemm() {
  constexpr GemmShape shape = gemm_shapes[Shape];
  constexpr std::false_type any_groups;
  constexpr std::true_type by_size;  // also has a kernel for one group
  std::vector<GemmKernel> kernels;
  const auto add = [&]<class Group>(Group, auto has_one_group) {
    const GemmKernel kind{Group::Codec::family,   Group::Codec::Codes::bits,
                          Group::Operand::is_f16, false,
                          Group::is_fused,        gemm_kernel<GemmForm<Shape, Group, false>>};
    if constexpr (decltype(has_one_group)::value) {
      kernels.push_back(kind);
      kernels.back().one_group = true;
      kernels.back().function = gemm_kernel<GemmForm<Shape, Group, true>>;
    }
    kernels.push_back(kind);
  };
  const auto add_codec = [&]<class Codec>(Codec, auto has_one_group) {
    if constexpr (gemm_shapes[Shape].f32_x()) {
      add(typename Codec::template Exact<BF16>{}, has_one_group);
    } else if constexpr (gemm_shapes[Shape].fp8()) {
      add(typename Codec::template Rounded<F16>{}, has_one_group);
    } else if constexpr (Codec::family == Family::zero_point) {
      add(typename Codec::template Fused<BF16>{}, has_one_group);
      // The bits are the same either way, so f16 has it only where dequantizing is a large share of the time.
      if constexpr (Codec::Codes::bits == 4 && gemm_shapes[Shape].wgmma && gemm_shapes[Shape].block_m <= 128) {
        add(typename Codec::template Fused<F16>{}, has_one_group);
      }
      if constexpr (Codec::Codes::bits == 4) add(typename Codec::template Rounded<BF16>{}, has_one_group);
      add(typename Codec::template Rounded<F16>{}, has_one_group);
    } else {
      add(typename Codec::template Rounded<BF16>{}, has_one_group);
      add(typename Codec::template Rounded<F16>{}, has_one_group);
    }
  };

  add_codec(ZeroPointCodec<4>{}, by_size);
  add_codec(OffsetCodec<4>{}, any_groups);
  add_codec(TableCodec<4>{}, any_groups);
  add_codec(FloatCodec<4>{}, any_groups);
  if constexpr (shape.takes_wide_codes()) {
    add_codec(OffsetCodec<5>{}, any_groups);
    add_codec(ZeroPointCodec<6>{}, any_groups);
    add_codec(OffsetCodec<6>{}, any_groups);
    // The kernels for one group do not fit the registers of the narrow shape for mma.sync.
    constexpr std::bool_constant<shape.wgmma || (shape.registers > 80)> by_size_if_room;
    add_codec(ZeroPointCodec<8>{}, by_size_if_room);
    add_codec(OffsetCodec<8>{}, any_groups);
    add_codec(FloatCodec<8>{}, by_size_if_room);
  }
  return kernels;
}

}  // namespace nybble::impl::cuda
