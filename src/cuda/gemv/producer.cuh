// The producer warps of the GEMV. Every way in which x can be awkward ends here: consumers see only padded
// rows of 16-bit values in the weights' own order.
//
// A lone warp runs at about eight cycles an instruction, so these loops only add to what they worked out beforehand.
#pragma once

#include <type_traits>

#include "cuda/common/gather.cuh"
#include "cuda/gemv/cta.cuh"
#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/mbarrier.cuh"
#include "cuda/ptx/pdl.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/ptx/warp.cuh"

namespace nybble::impl::cuda {

__device__ inline Strips strips_of(const GemvCall& call, const CtaWork& work, int first_chunk) {
  return {call.w,           work.expert, call.geometry.strip_bytes,
          work.first_strip, work.strips, work.first_chunk + first_chunk * call.geometry.cta_stride};
}

// The experts of a lone token may all share its row.
__device__ inline int first_x_row(const GemvCall& call, const CtaWork& work) {
  return call.x.rows == 1 && call.batches.rows == nullptr ? 0 : work.first_token * x_rows_per_token(call.x.dtype);
}

// Calls copy(std::true_type) in one lane if weights go by TMA, and copy(std::false_type) in all if not.
template <class Copy>
__device__ void with_copy_method(bool uses_tma, const Copy& copy) {
  if (ptx::has_tma && __builtin_expect(uses_tma, 1)) {
    if (ptx::elect_one()) copy(std::true_type{});
    __syncwarp();
  } else {
    copy(std::false_type{});
  }
}

// Making barriers and issuing a stage's copies one by one takes about as long as the memory does to answer. So each
// warp first asks L2 for one strip of the first stage, or of more.
__device__ inline void prefetch_stages(const GemvCall& call, const CtaWork& work, int warp, int first, int end) {
  const int first_chunk = first * call.plan.stage_chunks;
  const int chunks = min(work.chunks, end * call.plan.stage_chunks) - first_chunk;
  if (!call.uses_tma || warp >= work.strips || chunks <= 0) return;
  if (ptx::elect_one()) {
    Strips(call.w, work.expert, call.geometry.strip_bytes, work.first_strip + warp, 1, work.first_chunk + first_chunk)
        .prefetch_next(chunks * call.w.layout.chunk_bytes);
  }
  __syncwarp();
}

// Makes the pipeline's barriers and starts the first window of weights.
// Nothing happens until these copies are under way, so each warp takes a stage and waits for no other.
__device__ inline void start_pipeline(const GemvCall& call, const CtaWork& work, ptx::SharedAddress shared, int warp,
                                      int lane) {
  with_copy_method(call.uses_tma, [&](auto tma) {
#pragma unroll 1
    for (int stage = warp; stage < call.plan.stages; stage += blockDim.x / warp_lanes) {
      const Pipeline pipeline = pipeline_of(call, shared, stage);
      if (tma || lane == 0) {
        pipeline.weights_full().init(tma ? 1 : call.plan.weight_warps * warp_lanes);
        pipeline.x_full().init(call.plan.tma_x ? 1 : call.plan.x_warps * warp_lanes);
        pipeline.empty().init(work.strips * call.plan.k_warps * warp_lanes);
      }
      if constexpr (tma) {
        ptx::publish_barriers();
      } else {
        __syncwarp();
      }
      const int first = stage * call.plan.stage_chunks;
      const int chunks = min(call.plan.stage_chunks, work.chunks - first);
      if (stage < call.plan.window && chunks > 0) {
        strips_of(call, work, first)
            .copy_next<tma>(chunks * call.w.layout.chunk_bytes, pipeline, 0, call.geometry.strip_pitch, lane,
                            warp_lanes);
#pragma unroll 1
        for (int other = 1; !tma && other < call.plan.weight_warps; ++other) pipeline.weights_full().arrive();
      }
    }
  });
}

// The rest of the weights. Requests beyond the window would only queue, and delay x and other SMs.
__device__ inline void copy_weights(const GemvCall& call, const CtaWork& work, ptx::SharedAddress shared, int thread) {
  const int started = call.plan.window * call.plan.stage_chunks;
  const int after_first_lap = work.chunks - call.plan.stages * call.plan.stage_chunks;
  Strips strips = strips_of(call, work, started);
  Pipeline oldest_in_flight = pipeline_of(call, shared);
  Pipeline pipeline = pipeline_of(call, shared, call.plan.window - 1);
  with_copy_method(call.uses_tma, [&](auto tma) {
#pragma unroll 1
    for (int left = work.chunks - started; left > 0; left -= call.plan.stage_chunks) {
      const int bytes = min(left, call.plan.stage_chunks) * call.w.layout.chunk_bytes;
      pipeline.advance();
      oldest_in_flight.weights_full().wait(oldest_in_flight.parity());
      oldest_in_flight.advance();
      // The pipeline has filled up before x has come, which would leave DRAM idle.
      if (tma && left == after_first_lap && !pipeline.empty().has_ended(0)) strips.prefetch_next(bytes);
      pipeline.wait_until_empty();
      if constexpr (tma) pipeline.fence_before_tma();
      strips.copy_next<tma>(bytes, pipeline, 0, call.geometry.strip_pitch, thread, call.plan.weight_warps * warp_lanes);
      if constexpr (!tma) strips.skip((call.geometry.cta_stride - 1) * bytes);
    }
  });
}

// For one thread. The box is as wide as a stage's rows with their padding, so it needs no swizzle. An f32 x has been
// prepared, so each of its rows is two bf16 ones.
__device__ inline void copy_activations_by_tma(const GemvCall& call, const CtaWork& work, Pipeline pipeline) {
  constexpr int chunk_elements = chunk_columns / tma_element_columns;
  const int row = first_x_row(call, work);
  int column = work.first_chunk * chunk_elements;
  ptx::prefetch_tensor_map(&call.x_tensor_map);
  ptx::pdl_wait();
#pragma unroll 1
  for (int left = work.chunks; left > 0; left -= call.plan.stage_chunks, pipeline.advance()) {
    pipeline.wait_until_empty();
    pipeline.fence_before_tma();
    pipeline.x_full().arrive_expecting(call.geometry.x_rows * call.geometry.x_pitch);
    ptx::tma_load_2d(pipeline.stage() + call.geometry.x_offset, &call.x_tensor_map, column, row, pipeline.x_full());
    column += call.plan.stage_chunks * chunk_elements;
  }
}

// The same without TMA, and for rows that lie anywhere in x. Half a warp copies a chunk of one row.
__device__ inline void copy_activations(const GemvCall& call, const CtaWork& work, Pipeline& pipeline, int thread) {
  constexpr int chunk_bytes = GemvGeometry::x_chunk_bytes;
  constexpr int row_threads = chunk_bytes / copy_bytes;
  constexpr int unroll = 4;  // chunks whose copies share one address, so that none waits for a register
  const int rows_at_once = call.plan.x_warps * warp_lanes / row_threads;
  const int first_row = thread / row_threads;
  const int in_chunk = thread % row_threads * copy_bytes;
  const int to_offset = call.geometry.x_offset + first_row * call.geometry.x_pitch + in_chunk;
  const std::byte* from = call.x.data + int64_t{work.first_chunk} * chunk_bytes + in_chunk;
  // The chunks from here to the end of K, for this thread's columns.
  int present = ceil_div(call.w.layout.columns - in_chunk / 2, chunk_columns) - work.first_chunk;
  // Lane i knows where row i lies.
  const int64_t own_row_offset =
      source_row(call.batches, first_x_row(call, work) + min(thread % warp_lanes, work.x_rows - 1)) *
      call.x.row_stride * 2;
  const int end_row = work.x_rows + first_row % 2;  // both halves of the warp go round as often
  ptx::pdl_wait();
#pragma unroll 1
  for (int left = work.chunks; left > 0; left -= call.plan.stage_chunks) {
    const int chunks = min(left, call.plan.stage_chunks);
    pipeline.wait_until_empty();
#pragma unroll 1
    for (int first = 0; first < chunks; first += unroll) {
      ptx::SharedAddress row_to = pipeline.stage() + to_offset + first * chunk_bytes;
#pragma unroll 1
      for (int row = first_row; row < end_row; row += rows_at_once) {
        const std::byte* row_from = from + first * chunk_bytes + __shfl_sync(~0U, own_row_offset, row);
#pragma unroll
        for (int i = 0; i < unroll; ++i) {
          if (first + i < chunks && row < work.x_rows) {
            ptx::cp_async_or_zeros(row_to + i * chunk_bytes, row_from + i * chunk_bytes, first + i >= present);
          }
        }
        row_to += rows_at_once * call.geometry.x_pitch;
      }
    }
    pipeline.x_full().arrive_after_cp_async();
    pipeline.advance();
    from += chunks * call.geometry.cta_stride * chunk_bytes;
    present -= chunks * call.geometry.cta_stride;
  }
}

// For an x that could not be prepared, or is too small to be worth it. The warps take the chunks in turn, and each lane
// four columns of them.
template <class Element>
__device__ void gather_activations(const GemvCall& call, const CtaWork& work, Pipeline pipeline, int warp, int lane) {
  constexpr int unroll = 4;  // tokens whose loads are all issued before any is waited for
  const auto inputs_in = [&](int chunk) {
    return inputs_of(call.w, (work.first_chunk + chunk * call.geometry.cta_stride) * chunk_columns + lane * 4);
  };
  int chunk = warp;
  int4 next_inputs = inputs_in(chunk);
  ptx::pdl_wait();
#pragma unroll 1
  for (int first = 0; first < work.chunks; first += call.plan.stage_chunks, pipeline.advance()) {
    pipeline.wait_until_empty();
#pragma unroll 1
    for (; chunk < min(first + call.plan.stage_chunks, work.chunks); chunk += call.plan.x_warps) {
      const int4 inputs = next_inputs;
      next_inputs = inputs_in(chunk + call.plan.x_warps);
      const ptx::SharedAddress to =
          pipeline.stage() + call.geometry.x_offset + (chunk - first) * GemvGeometry::x_chunk_bytes + lane * 8;
#pragma unroll 1
      for (int token = 0; token < work.tokens; token += unroll) {
        FourColumns<Element> columns[unroll];
#pragma unroll
        for (int j = 0; j < unroll; ++j) {
          if (token + j == work.tokens) break;
          columns[j].load(call.x, work.first_token + token + j, inputs);
        }
#pragma unroll
        for (int j = 0; j < unroll; ++j) {
          if (token + j == work.tokens) break;
          columns[j].store_as_rows(token + j, [&](int row, uint2 bits) {
            ptx::store_two_words(to + row * call.geometry.x_pitch, bits.x, bits.y);
          });
        }
      }
    }
    pipeline.x_full().arrive();
  }
}

}  // namespace nybble::impl::cuda
