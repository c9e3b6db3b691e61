// What the warps in a block of the decode kernel share: the call, their part of it, and the ring.
#pragma once

#include "core/operation.hpp"
#include "cuda/decode_plan.hpp"
#include "cuda/ptx.cuh"

namespace nybble::impl::cuda {

struct DecodeCall {
  Weights w;
  DecodePlan plan;
  DecodeGeometry geometry;
  bool bulk_copies;
  View x;
  Epilogue epilogue;
};

// The grid is (bands * split, passes).
struct BlockWork {
  __device__ explicit BlockWork(const DecodeCall& call)
      : rank(blockIdx.x & (call.plan.split - 1)),
        first_strip((blockIdx.x >> call.geometry.split_bits) * call.plan.band_strips),
        strips(min(call.plan.band_strips, call.w.layout.strips - first_strip)),
        first_chunk(rank * call.w.layout.chunks >> call.geometry.split_bits),
        chunks(((rank + 1) * call.w.layout.chunks >> call.geometry.split_bits) - first_chunk),
        first_token(blockIdx.y * call.plan.tokens),
        tokens(min(call.plan.tokens, static_cast<int>(call.x.rows) - first_token)),
        x_rows(tokens * x_rows_per_token(call.x.dtype)) {}

  int rank;
  int first_strip;
  int strips;
  int first_chunk;
  int chunks;
  int first_token;
  int tokens;
  int x_rows;
};

// A multiplying warp's part of that.
struct WarpWork {
  __device__ WarpWork(const DecodeCall& call, int warp)
      : strip((warp - 1 - call.plan.x_warps) >> call.geometry.phase_bits),
        phase((warp - 1 - call.plan.x_warps) & (call.plan.phases - 1)) {}

  int strip;  // of the band
  int phase;
};

// The warps walk a ring of stages. The copiers wait until a stage is emptied and fill it; the multipliers wait until
// both its parts have landed, and empty it. Each of a stage's barriers goes through one phase per lap.
class Ring {
 public:
  __device__ Ring(const DecodeCall& call, ptx::SharedAddress shared, int stage = 0)
      : first_barriers_(shared + barrier_size),
        last_barriers_(first_barriers_ + (call.plan.stages - 1) * stage_barriers_size),
        stage_bytes_(call.geometry.stage_bytes),
        wrap_bytes_((call.plan.stages - 1) * stage_bytes_),
        barriers_(first_barriers_ + stage * stage_barriers_size),
        stage_(shared + call.geometry.ring_offset + stage * stage_bytes_) {}

  __device__ ptx::Barrier weights_landed() const { return {barriers_}; }
  __device__ ptx::Barrier x_landed() const { return {barriers_ + barrier_size}; }
  __device__ ptx::Barrier emptied() const { return {barriers_ + 2 * barrier_size}; }
  __device__ ptx::SharedAddress stage() const { return stage_; }
  __device__ int parity() const { return parity_; }

  // A new barrier counts the phase before its first as ended, so the first lap does not wait.
  __device__ void wait_until_emptied() const { emptied().wait(parity_ ^ 1); }

  __device__ void wait_until_landed() const {
    // Asking both at once hides the latency of one.
    if (weights_landed().has_ended(parity_) & x_landed().has_ended(parity_)) return;
    weights_landed().wait(parity_);
    x_landed().wait(parity_);
  }

  // Returns by how many bytes the stage has moved.
  __device__ int advance() {
    const bool wraps = barriers_ == last_barriers_;
    const int moved = wraps ? -wrap_bytes_ : stage_bytes_;
    barriers_ = wraps ? first_barriers_ : barriers_ + stage_barriers_size;
    stage_ += moved;
    parity_ ^= wraps;
    return moved;
  }

 private:
  static constexpr int barrier_size = 8;
  static constexpr int stage_barriers_size = 3 * barrier_size;
  static_assert(barrier_size + max_stages * stage_barriers_size <= DecodeGeometry::barrier_bytes);

  ptx::SharedAddress first_barriers_;
  ptx::SharedAddress last_barriers_;
  int stage_bytes_;
  int wrap_bytes_;

  ptx::SharedAddress barriers_;
  ptx::SharedAddress stage_;
  int parity_ = 0;
};

}  // namespace nybble::impl::cuda
