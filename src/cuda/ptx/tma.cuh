// The Tensor Memory Accelerator, with which one thread starts a whole copy.
#pragma once

#include "cuda/ptx/mbarrier.cuh"

namespace nybble::impl::cuda::ptx {

// The newer name for the CTA's own shared memory spares sm_120 a call into the driver for every copy.
#if __CUDA_ARCH__ >= 1000
#define NYBBLE_OWN_SHARED "shared::cta"
#else
#define NYBBLE_OWN_SHARED "shared::cluster"
#endif

// sm_90: one thread copies any multiple of 16 bytes, which count towards the barrier's expected bytes.
__device__ inline void tma_load(SharedAddress to, const void* from, int bytes, Barrier done) {
  NYBBLE_SM90_ASM("cp.async.bulk." NYBBLE_OWN_SHARED ".global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                  :
                  : "r"(to), "l"(from), "r"(bytes), "r"(done.address)
                  : "memory");
}

// sm_90: the same for bytes that are read only once, and so should not push activations out of L2.
__device__ inline void tma_load_once(SharedAddress to, const void* from, int bytes, Barrier done) {
  NYBBLE_SM90_ASM(
      "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
      "  cp.async.bulk." NYBBLE_OWN_SHARED
      ".global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], "
      "policy; }"
      :
      : "r"(to), "l"(from), "r"(bytes), "r"(done.address)
      : "memory");
}

// sm_90: the same, but only as far as L2.
__device__ inline void tma_prefetch(const void* from, int bytes) {
  NYBBLE_SM90_ASM(
      "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
      "  cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, policy; }"
      :
      : "l"(from), "r"(bytes)
      : "memory");
}

// sm_90: one thread copies a box of a matrix, from the given column and row. The barrier counts its bytes.
__device__ inline void tma_load_2d(SharedAddress to, const void* tensor_map, int column, int row, Barrier done) {
  NYBBLE_SM90_ASM("cp.async.bulk.tensor.2d." NYBBLE_OWN_SHARED
                  ".global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
                  :
                  : "r"(to), "l"(tensor_map), "r"(column), "r"(row), "r"(done.address)
                  : "memory");
}

// sm_90
__device__ inline void prefetch_tensor_map(const void* tensor_map) {
  NYBBLE_SM90_ASM("prefetch.tensormap [%0];" ::"l"(tensor_map));
}

#undef NYBBLE_OWN_SHARED

}  // namespace nybble::impl::cuda::ptx
