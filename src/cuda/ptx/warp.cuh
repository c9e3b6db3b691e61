// Shuffles and barriers among lanes and warps.
#pragma once

#include <cstdint>

#include "cuda/ptx/sm90.cuh"

namespace nybble::impl::cuda::ptx {

// A value that is the same in all lanes, in a form that the compiler keeps in a register. Left to itself it derives
// such values anew inside loops, from special registers that are slow to read.
template <class Value>
__device__ Value pinned(Value value) {
  return __shfl_sync(~0U, value, 0);
}

__device__ inline int pinned_lane() { return __shfl_xor_sync(~0U, threadIdx.x % 32, 0); }

// The word of one of the four lanes that share rows.
__device__ inline uint32_t from_quad_or(bool shuffle, uint32_t word, int lane, uint32_t otherwise) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p shfl.sync.idx.b32 %0, %1, %2, 0x1c1f, 0xffffffff; }"
               : "+r"(otherwise)
               : "r"(word), "r"(lane), "r"(static_cast<int>(shuffle)));
  return otherwise;
}

// sm_90: true in one lane. Unlike a test of the lane's number, it tells the compiler so.
__device__ inline bool elect_one() {
  uint32_t elected = 0;
  NYBBLE_SM90_ASM("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
}

// __syncthreads for some whole warps of a CTA.
template <int Barrier = 1>
__device__ void sync_threads(int threads) {
  asm volatile("bar.sync %0, %1;" ::"n"(Barrier), "r"(threads) : "memory");
}

}  // namespace nybble::impl::cuda::ptx
