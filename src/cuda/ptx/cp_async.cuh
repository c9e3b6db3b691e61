// Asynchronous copies of 16 bytes a thread, for GPUs without TMA.
#pragma once

#include "cuda/ptx/shared_memory.cuh"

namespace nybble::impl::cuda::ptx {

// Copies 16 bytes to shared memory. It takes no cache policy, because ptxas 13.0 can turn that form into an illegal
// instruction for sm_90 when part of the address is uniform.
__device__ inline void cp_async(SharedAddress to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

// The same, or with `zeros` writes zeros and reads nothing.
__device__ inline void cp_async_or_zeros(SharedAddress to, const void* from, bool zeros) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; }"
               :
               : "r"(to), "l"(from), "r"(static_cast<int>(zeros))
               : "memory");
}

// Copies a word, and leaves its sector in L1.
__device__ inline void cp_async_through_l1(SharedAddress to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

// A thread must not end before its calls of cp_async are complete.
__device__ inline void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace nybble::impl::cuda::ptx
