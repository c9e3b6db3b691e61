// The copying warps of the decode kernel. Every way in which x can be awkward ends here: multipliers see only padded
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

__device__ inline Strips strips_of(const DecodeCall& call, const BlockWork& work, int first_chunk) {
  return {call.w,           work.expert, call.geometry.strip_bytes,
          work.first_strip, work.strips, work.first_chunk + first_chunk};
}

// The experts of a lone token may all share its row.
__device__ inline int first_x_row(const DecodeCall& call, const BlockWork& work) {
  return call.x.rows == 1 ? 0 : work.first_token * x_rows_per_token(call.x.dtype);
}

// Calls copy(std::true_type) in one lane if weights go by bulk copies, and copy(std::false_type) in all if not.
template <class Copy>
__device__ void with_copy_method(bool bulk_copies, const Copy& copy) {
  if (ptx::has_hopper_features && __builtin_expect(bulk_copies, 1)) {
    if (ptx::elect_one()) copy(std::true_type{});
    __syncwarp();
  } else {
    copy(std::false_type{});
  }
}

// Making barriers and issuing a stage's copies one by one takes about as long as the memory does to answer. So each
// warp first asks L2 for one strip of the first stage, or of more.
__device__ inline void prefetch_stages(const DecodeCall& call, const BlockWork& work, int warp, int first, int end) {
  const int first_chunk = first * call.plan.stage_chunks;
  const int chunks = min(work.chunks, end * call.plan.stage_chunks) - first_chunk;
  if (!call.bulk_copies || warp >= work.strips || chunks <= 0) return;
  if (ptx::elect_one()) {
    Strips(call.w, work.expert, call.geometry.strip_bytes, work.first_strip + warp, 1, work.first_chunk + first_chunk)
        .prefetch_next(chunks * call.w.layout.chunk_bytes);
  }
  __syncwarp();
}

// Makes the ring's barriers and starts the first window of weights.
// Nothing happens until these copies are under way, so each warp takes a stage and waits for no other.
__device__ inline void start_ring(const DecodeCall& call, const BlockWork& work, ptx::SharedAddress shared, int warp,
                                  int lane) {
  with_copy_method(call.bulk_copies, [&](auto bulk) {
#pragma unroll 1
    for (int stage = warp; stage < call.plan.stages; stage += call.geometry.warps) {
      const Ring ring = ring_of(call, shared, stage);
      if (bulk || lane == 0) {
        ring.weights_landed().init(bulk ? 1 : warp_lanes);
        ring.x_landed().init(call.plan.bulk_x ? 1 : call.plan.x_warps * warp_lanes);
        ring.emptied().init(work.strips * call.plan.phases * warp_lanes);
      }
      if constexpr (bulk) {
        ptx::publish_barriers();
      } else {
        __syncwarp();
      }
      const int first = stage * call.plan.stage_chunks;
      const int chunks = min(call.plan.stage_chunks, work.chunks - first);
      if (stage < call.plan.window && chunks > 0) {
        strips_of(call, work, first)
            .copy_next<bulk>(chunks * call.w.layout.chunk_bytes, ring, 0, call.geometry.strip_pitch, lane);
      }
    }
  });
}

// The rest of the weights. Requests beyond the window would only queue, and delay x and other multiprocessors.
__device__ inline void copy_weights(const DecodeCall& call, const BlockWork& work, ptx::SharedAddress shared,
                                    int lane) {
  const int started = call.plan.window * call.plan.stage_chunks;
  const int after_first_lap = work.chunks - call.plan.stages * call.plan.stage_chunks;
  Strips strips = strips_of(call, work, started);
  Ring oldest_in_flight = ring_of(call, shared);
  Ring ring = ring_of(call, shared, call.plan.window - 1);
  with_copy_method(call.bulk_copies, [&](auto bulk) {
#pragma unroll 1
    for (int left = work.chunks - started; left > 0; left -= call.plan.stage_chunks) {
      const int bytes = min(left, call.plan.stage_chunks) * call.w.layout.chunk_bytes;
      ring.advance();
      oldest_in_flight.weights_landed().wait(oldest_in_flight.parity());
      oldest_in_flight.advance();
      // The ring has filled up before x has come, and the memory would rest.
      if (bulk && left == after_first_lap && !ring.emptied().has_ended(0)) strips.prefetch_next(bytes);
      ring.wait_until_emptied();
      strips.copy_next<bulk>(bytes, ring, 0, call.geometry.strip_pitch, lane);
    }
  });
}

// For one thread. The box is as wide as a stage's rows with their padding, so it needs no swizzle. An f32 x has been
// prepared, so each of its rows is two bf16 ones.
__device__ inline void copy_activations_in_bulk(const DecodeCall& call, const BlockWork& work, Ring ring) {
  constexpr int chunk_elements = chunk_columns / x_map_columns;
  const int row = first_x_row(call, work);
  int column = work.first_chunk * chunk_elements;
  ptx::prefetch_tensor_map(&call.x_map);
  ptx::wait_for_previous_kernel();
#pragma unroll 1
  for (int left = work.chunks; left > 0; left -= call.plan.stage_chunks, ring.advance()) {
    ring.wait_until_emptied();
    ring.x_landed().arrive_expecting(call.geometry.x_rows * call.geometry.x_pitch);
    ptx::copy_tensor(ring.stage() + call.geometry.x_offset, &call.x_map, column, row, ring.x_landed());
    column += call.plan.stage_chunks * chunk_elements;
  }
}

// The same without the bulk engine. Half a warp copies a chunk of one row.
__device__ inline void copy_activations(const DecodeCall& call, const BlockWork& work, Ring ring, int thread) {
  constexpr int chunk_bytes = DecodeGeometry::x_chunk_bytes;
  constexpr int row_threads = chunk_bytes / copy_bytes;
  constexpr int batch = 4;  // chunks whose copies share one address, so that none waits for a register
  const int rows_at_once = call.plan.x_warps * warp_lanes / row_threads;
  const int first_row = thread / row_threads;
  const int in_chunk = thread % row_threads * copy_bytes;
  const int64_t from_pitch = call.x.row_stride * 2;
  const int to_offset = call.geometry.x_offset + first_row * call.geometry.x_pitch + in_chunk;
  const std::byte* from = call.x.data + (first_x_row(call, work) + first_row) * from_pitch +
                          int64_t{work.first_chunk} * chunk_bytes + in_chunk;
  // The chunks from here to the end of K, for this thread's columns.
  int present = ceil_div(call.w.layout.columns - in_chunk / 2, chunk_columns) - work.first_chunk;
  ptx::wait_for_previous_kernel();
#pragma unroll 1
  for (int left = work.chunks; left > 0; left -= call.plan.stage_chunks) {
    const int chunks = min(left, call.plan.stage_chunks);
    ring.wait_until_emptied();
#pragma unroll 1
    for (int first = 0; first < chunks; first += batch) {
      const std::byte* row_from = from + first * chunk_bytes;
      ptx::SharedAddress row_to = ring.stage() + to_offset + first * chunk_bytes;
#pragma unroll 1
      for (int row = first_row; row < work.x_rows; row += rows_at_once) {
#pragma unroll
        for (int i = 0; i < batch; ++i) {
          if (first + i < chunks) {
            ptx::copy_async_or_zeros(row_to + i * chunk_bytes, row_from + i * chunk_bytes, first + i >= present);
          }
        }
        row_from += rows_at_once * from_pitch;
        row_to += rows_at_once * call.geometry.x_pitch;
      }
    }
    ring.x_landed().arrive_after_copies();
    ring.advance();
    from += chunks * chunk_bytes;
    present -= chunks;
  }
}

// For an x that could not be prepared, or is too small to be worth it. The warps take the chunks in turn, and each lane
// four columns of them.
template <class Element>
__device__ void gather_activations(const DecodeCall& call, const BlockWork& work, Ring ring, int warp, int lane) {
  constexpr int batch = 4;  // tokens whose loads are all issued before any is waited for
  const auto inputs_in = [&](int chunk) {
    return inputs_of(call.w, (work.first_chunk + chunk) * chunk_columns + lane * 4);
  };
  int chunk = warp;
  int4 next_inputs = inputs_in(chunk);
  ptx::wait_for_previous_kernel();
#pragma unroll 1
  for (int first = 0; first < work.chunks; first += call.plan.stage_chunks, ring.advance()) {
    ring.wait_until_emptied();
#pragma unroll 1
    for (; chunk < min(first + call.plan.stage_chunks, work.chunks); chunk += call.plan.x_warps) {
      const int4 inputs = next_inputs;
      next_inputs = inputs_in(chunk + call.plan.x_warps);
      const ptx::SharedAddress to =
          ring.stage() + call.geometry.x_offset + (chunk - first) * DecodeGeometry::x_chunk_bytes + lane * 8;
#pragma unroll 1
      for (int token = 0; token < work.tokens; token += batch) {
        FourColumns<Element> columns[batch];
#pragma unroll
        for (int j = 0; j < batch; ++j) {
          if (token + j == work.tokens) break;
          columns[j].load(call.x, work.first_token + token + j, inputs);
        }
#pragma unroll
        for (int j = 0; j < batch; ++j) {
          if (token + j == work.tokens) break;
          columns[j].store_as_rows(token + j, [&](int row, uint2 bits) {
            ptx::store_two_words(to + row * call.geometry.x_pitch, bits.x, bits.y);
          });
        }
      }
    }
    ring.x_landed().arrive();
  }
}

}  // namespace nybble::impl::cuda
