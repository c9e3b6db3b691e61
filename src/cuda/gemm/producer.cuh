// The copying warpgroup of the GEMM kernel. It runs ahead of the multipliers by the length of the ring, also from one
// patch into the next.
//
// With bulk copies, one warp sees to the weights and the others to x. Without them all four share both, as a lone warp
// issues only some 6 bytes a clock beside warps that multiply.
#pragma once

#include "cuda/common/gather.cuh"
#include "cuda/gemm/cta.cuh"
#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/pdl.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/ptx/warp.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace nybble::impl::cuda {

template <class Form>
class GemmCopier {
 public:
  __device__ GemmCopier(const GemmCall& call, ptx::SharedAddress shared) : call_(call), shared_(shared) {}

  // For any warp of the block, which share out the stages: a barrier takes some 85 clocks to make.
  __device__ void init_ring(int warp, int warps) const {
#pragma unroll 1
    for (int stage = warp; stage < call_.plan.stages; stage += warps) {
      const Ring ring = ring_of(call_, shared_, stage);
      ring.weights_landed().init(bulk() ? 1 : warpgroup_threads);
      ring.x_landed().init(!bulk() ? warpgroup_threads : call_.plan.gather_x ? x_warps * warp_lanes : 1);
      ring.emptied().init(call_.plan.warpgroups * warpgroup_threads);
    }
  }

  // For one thread: asks L2 for as much of the first patch's weights as the ring holds.
  __device__ void prefetch_weights() const {
    const Patch<Form> patch(call_, blockIdx.x);
    if (!bulk() || patch.tokens == 0) return;
    strips_of(patch).prefetch_next(min(chunks_of_block(call_), call_.plan.stages) * call_.w.layout.chunk_bytes);
  }

  __device__ void run(int warp, int lane) const {
    if (!bulk()) {
      for_each_stage_in_order([&](const Patch<Form>& patch, int chunk, const Ring& ring) {
        copy_weights(patch, chunk, ring, warp, lane);
        if (call_.plan.gather_x) {
          gather_x(patch, chunk, ring, warp, warpgroup_warps, lane);
        } else {
          copy_x(patch, chunk, ring, warp * warp_lanes + lane);
        }
      });
      ptx::wait_for_copies();
    } else if (warp == 0) {
      if (ptx::elect_one()) copy_all_weights_in_bulk();
    } else if (call_.plan.gather_x) {
      for_each_stage_in_order([&](const Patch<Form>& patch, int chunk, const Ring& ring) {
        gather_x(patch, chunk, ring, warp - 1, x_warps, lane);
      });
    } else if (warp == 1 && ptx::elect_one()) {
      ptx::prefetch_tensor_map(&call_.x_map);
      for_each_stage_in_order(
          [&](const Patch<Form>& patch, int chunk, const Ring& ring) { copy_x_in_bulk(patch, chunk, ring); });
    }
    __syncwarp();
  }

 private:
  static constexpr int x_warps = warpgroup_warps - 1;
  static constexpr int rows_per_token = Form::slab_rows / Form::slab_tokens;  // of a prepared x

  __device__ bool bulk() const { return Form::wgmma || (ptx::has_hopper_features && call_.bulk_copies); }

  __device__ Strips strips_of(const Patch<Form>& patch) const {
    return {call_.w,           patch.expert, call_.geometry.strip_bytes,
            patch.first_strip, patch.strips, first_chunk_of_block(call_)};
  }

  // These need not wait for the previous kernel: wait_for_blob has, if that could have written them.
  __device__ void copy_all_weights_in_bulk() const {
    const int chunk_bytes = call_.w.layout.chunk_bytes;
    Ring ring = ring_of(call_, shared_);
    for_each_patch<Form>(call_, [&](const Patch<Form>& patch) {
      Strips strips = strips_of(patch);
#pragma unroll 1
      for (int left = chunks_of_block(call_); left > 0; --left, ring.advance()) {
        ring.wait_until_emptied();
        strips.copy_next<true>(chunk_bytes, ring, call_.geometry.weights_offset, chunk_bytes, 0);
      }
    });
  }

  // Calls fill(patch, chunk, ring) for every stage once it is empty, and after the previous kernel. The multipliers
  // touch c and y only when x has landed, so that wait covers them too.
  template <class Fill>
  __device__ void for_each_stage_in_order(const Fill& fill) const {
    Ring ring = ring_of(call_, shared_);
    for_each_patch<Form>(call_, [&](const Patch<Form>& patch) {
      int chunk = first_chunk_of_block(call_);
      ptx::wait_for_previous_kernel();
      if constexpr (Form::admits_next_early) ptx::let_next_kernel_start();
#pragma unroll 1
      for (int left = chunks_of_block(call_); left > 0; --left, ++chunk, ring.advance()) {
        ring.wait_until_emptied();
        fill(patch, chunk, ring);
      }
    });
    ptx::wait_for_previous_kernel();  // in case there was no patch
    ptx::let_next_kernel_start();
  }

  // Rows past the slab's tokens keep whatever was there.
  __device__ void copy_x_in_bulk(const Patch<Form>& patch, int chunk, const Ring& ring) const {
    ring.x_landed().arrive_expecting(call_.geometry.slab_tokens * rows_per_token * 2 * GemmGeometry::x_pitch);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      ptx::copy_tensor(ring.stage() + half * Form::half_bytes, &call_.x_map,
                       (2 * chunk + half) * (GemmGeometry::half_columns / x_map_columns),
                       patch.first_token * rows_per_token, ring.x_landed());
    }
  }

  __device__ void copy_weights(const Patch<Form>& patch, int chunk, const Ring& ring, int warp, int lane) const {
    const int chunk_bytes = call_.w.layout.chunk_bytes;
    const int at = lane * copy_bytes;
    const std::byte* from = call_.w.blob_of(patch.expert) + int64_t{chunk} * chunk_bytes + at +
                            static_cast<unsigned>(patch.first_strip + warp) * call_.geometry.strip_bytes;
    ptx::SharedAddress to = ring.stage() + call_.geometry.weights_offset + warp * chunk_bytes + at;
#pragma unroll
    for (int first = 0; first < Form::max_warpgroups * Form::panel_strips; first += warpgroup_warps) {
      if (first + warp >= patch.strips) break;
#pragma unroll
      for (int i = 0; i < max_chunk_bytes; i += warp_lanes * copy_bytes) {
        if (i < chunk_code_bytes || at + i < chunk_bytes) ptx::copy_async(to + i, from + i);
      }
      from += warpgroup_warps * call_.geometry.strip_bytes;
      to += warpgroup_warps * chunk_bytes;
    }
    ring.weights_landed().arrive_after_copies();
  }

  // Half a warp copies a row, and the warpgroup a piece. Rows past M and columns past K become zeros.
  __device__ void copy_x(const Patch<Form>& patch, int chunk, const Ring& ring, unsigned thread) const {
    constexpr int row_units = chunk_columns * 2 / copy_bytes;
    static_assert(warpgroup_threads / row_units == operand_rows);
    const int row = thread / row_units;
    const int column = chunk * chunk_columns + thread % row_units * (copy_bytes / 2);
    const int rows_left = column < call_.w.layout.columns ? patch.tokens * rows_per_token - row : 0;
    const int64_t pitch = call_.x.row_stride * 2;
    const std::byte* from = call_.x.data + (patch.first_token * rows_per_token + row) * pitch + int64_t{column} * 2;
    const ptx::SharedAddress to = ring.stage() + x_offset<Form>(row, thread % row_units);
#pragma unroll
    for (int piece = 0; piece < Form::pieces; ++piece, from += operand_rows * pitch) {
      ptx::copy_async_or_zeros(to + piece * GemmGeometry::swizzle_bytes, from, piece * operand_rows >= rows_left);
    }
    ring.x_landed().arrive_after_copies();
  }

  // For an x that could not be prepared. Each lane takes four columns. Rows past M keep whatever was there, and their
  // results are dropped.
  __device__ void gather_x(const Patch<Form>& patch, int chunk, const Ring& ring, int warp, int warps, int lane) const {
    constexpr int batch = 2;  // tokens whose loads are all issued before any is waited for
    const int4 inputs = inputs_of(call_.w, chunk * chunk_columns + lane * 4);
#pragma unroll 1
    for (int token = warp * batch; token < patch.tokens; token += warps * batch) {
      FourColumns<std::conditional_t<Form::f32_x, float, uint16_t>> columns[batch];
#pragma unroll
      for (int j = 0; j < batch; ++j) {
        if (token + j < patch.tokens) columns[j].load(call_.x, patch.first_token + token + j, inputs);
      }
#pragma unroll
      for (int j = 0; j < batch; ++j) {
        columns[j].store_as_rows(token + j, [&](int row, uint2 bits) {
          ptx::store_two_words(ring.stage() + x_offset<Form>(row, lane / 2) + lane % 2 * 8, bits.x, bits.y);
        });
      }
    }
    if constexpr (Form::wgmma) ptx::publish_stores();
    ring.x_landed().arrive();
  }

  const GemmCall& call_;
  ptx::SharedAddress shared_;
};

}  // namespace nybble::impl::cuda
