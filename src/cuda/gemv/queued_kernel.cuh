// The GEMV for a sorted product. It has the warps and the main loop of kernel.cu, but its CTAs are persistent and take
// one work item after another: see common/work_queue.cuh. They never split K, and their consumers write y.
//
// It is a kernel of its own because the loop over items would delay the end of a dense product. It takes one tile of x
// at a time, since the GEMM is as fast for experts with more rows.
#pragma once

#include "cuda/common/blob_guard.cuh"
#include "cuda/gemv/consumer.cuh"
#include "cuda/gemv/producer.cuh"
#include "cuda/gemv/split_k.cuh"

namespace nybble::impl::cuda {

// For one warp. As in copy_weights, only a window of stages is in flight.
__device__ inline void copy_queued_weights(const GemvCall& call, ptx::SharedAddress shared, int lane) {
  Pipeline oldest_in_flight = pipeline_of(call, shared);
  Pipeline pipeline = oldest_in_flight;
  int window_left = call.plan.window;
  WorkQueue queue;
  with_copy_method(call.uses_tma, [&](auto tma) {
#pragma unroll 1
    while (true) {
      const CtaWork work = CtaWork::with_all_of_k(
          call, queue.take(call.batches, call.geometry.n_blocks, pipeline, tma || lane == 0, [&] {
            if (!tma) __syncwarp();
          }));
      if (work.tokens == 0) return;
      Strips strips = strips_of(call, work, 0);
#pragma unroll 1
      for (int left = work.chunks; left > 0; left -= call.plan.stage_chunks, pipeline.advance()) {
        if (window_left > 0) {
          --window_left;
        } else {
          oldest_in_flight.weights_full().wait(oldest_in_flight.parity());
          oldest_in_flight.advance();
        }
        pipeline.wait_until_empty();
        if constexpr (tma) pipeline.fence_before_tma();
        strips.copy_next<tma>(min(left, call.plan.stage_chunks) * call.w.layout.chunk_bytes, pipeline, 0,
                              call.geometry.strip_pitch, lane, warp_lanes);
      }
    }
  });
}

__device__ inline void copy_queued_activations(const GemvCall& call, Pipeline pipeline, int thread) {
  ptx::pdl_wait();
  ptx::pdl_trigger();  // the next kernel's CTAs then take the place of those that find the queue empty
#pragma unroll 1
  while (true) {
    pipeline.wait_until_empty();
    const CtaWork work = CtaWork::with_all_of_k(call, receive_item(pipeline));
    if (work.tokens == 0) return;
    copy_activations(call, work, pipeline, thread);
  }
}

// The next item begins with a new stage, even if K ended within this one, or before the warp's first chunk of it.
__device__ inline void leave_last_stage(const GemvCall& call, const WarpWork& part, Pipeline& pipeline) {
  const int in_last_stage = call.geometry.last_stage_chunks;
  if (in_last_stage > call.plan.stage_chunks - call.plan.k_warps + part.k_warp) return;
  pipeline.wait_until_full();
  pipeline.empty().arrive();
  pipeline.advance();
}

// A consumer thread's place. It is worked out wherever it is needed, in a way that the compiler cannot lift out of the
// loop over items: the main loop has no registers to spare for keeping it.
struct ConsumerPlace {
  __device__ ConsumerPlace(const GemvCall& call, ptx::SharedAddress shared)
      : ConsumerPlace(call, shared, __shfl_xor_sync(~0U, threadIdx.x, 0)) {}

  int thread;  // among the consumers
  int lane;
  WarpWork part;
  WarpNote note;

 private:
  __device__ ConsumerPlace(const GemvCall& call, ptx::SharedAddress shared, unsigned in_cta)
      : thread(in_cta - call.geometry.producer_warps * warp_lanes),
        lane(in_cta % warp_lanes),
        part(call, ptx::pinned(in_cta / warp_lanes)),
        note(shared, in_cta / warp_lanes) {}
};

template <class Dequantizer>
__device__ void consume_queue(const GemvCall& call, ptx::SharedAddress shared) {
  using Operand = typename Dequantizer::Operand;
  const int consumers = call.geometry.consumer_warps * warp_lanes;
  const ptx::SharedAddress lookups = shared + call.geometry.lookups_offset;
  SharedLookups::fill<Operand, typename Dequantizer::Codec>(call.w, lookups, ConsumerPlace(call, shared).thread,
                                                            consumers);
  Pipeline pipeline = pipeline_of(call, shared);
#pragma unroll 1
  while (true) {
    const WorkItem item = receive_item(pipeline);
    if (ptx::pinned<int>(item.tokens) == 0) return;
    const ConsumerPlace before(call, shared);
    before.note.replace(item, before.lane);
    pipeline.find_stage(shared + call.geometry.stages_offset);
    const CtaWork work = CtaWork::with_all_of_k(call, item);
    // A warp past the last strip only keeps its place in the pipeline: its sums are dropped.
    const Dequantizer dequantizer(call.w, work.expert, work.first_strip + before.part.strip, before.lane, lookups);
    float totals[strip_tiles][1][4] = {};
    GemvConsumer<Dequantizer, 1, true>(call, dequantizer, before.lane).run(work, before.part, pipeline, totals);

    const ConsumerPlace after(call, shared);
    leave_last_stage(call, after.part, pipeline);
    const GemvReducer<1, false> reducer(call, CtaWork::with_all_of_k(call, after.note.recall()), shared, after.lane);
    reducer.push(after.part, totals);
    reducer.write_outputs(after.thread, consumers, Operand::unit);
    reducer.wait_for_all_sums();
  }
}

template <class Dequantizer>
__global__ void __maxnreg__(gemv_registers) queued_gemv_kernel(const __grid_constant__ GemvCall call) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ __align__(128) std::byte memory[];
  const ptx::SharedAddress shared = ptx::pinned(ptx::shared_address(memory));
  const int warp = ptx::pinned(threadIdx.x / warp_lanes);
  const int lane = threadIdx.x % warp_lanes;
  if (threadIdx.x < call.plan.stages) {
    const Pipeline pipeline = pipeline_of(call, shared, threadIdx.x);
    pipeline.weights_full().init(call.uses_tma ? 1 : warp_lanes);
    pipeline.x_full().init(call.plan.x_warps * warp_lanes);
    pipeline.empty().init(call.geometry.consumer_warps * warp_lanes);
    ptx::publish_barriers();
  }
  if (threadIdx.x == blockDim.x - 1) GemvReducer<1, false>(call, CtaWork(call, {}), shared, lane).init_barrier();
  wait_for_blob(call.w, [] {});
  __syncthreads();

  if (warp >= call.geometry.producer_warps) return consume_queue<Dequantizer>(call, shared);
  if (warp == 0) {
    const StampCheck stamp(call.w, true);
    copy_queued_weights(call, shared, lane);
    stamp.require();
  } else {
    copy_queued_activations(call, pipeline_of(call, shared), threadIdx.x - warp_lanes);
  }
  ptx::cp_async_wait_all();
#endif
}

}  // namespace nybble::impl::cuda
