// The barriers of a pipeline.
#pragma once

#include "cuda/ptx/shared_memory.cuh"
#include "cuda/ptx/sm90.cuh"

namespace nybble::impl::cuda::ptx {

// A barrier in shared memory. A phase ends when all its arrivals, and all the bytes that it expects, have come.
struct Barrier {
  SharedAddress address;

  __device__ void init(int arrivals) const {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }
  __device__ void arrive() const { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address) : "memory"); }

  // Arrives once this thread's earlier calls of cp_async are complete.
  __device__ void arrive_after_cp_async() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address) : "memory");
  }
  // sm_90
  __device__ void arrive_expecting(int bytes) const {
    NYBBLE_SM90_ASM("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }

  // Whether the latest phase with this parity has ended.
  __device__ bool has_ended(int parity) const {
    uint32_t ended;
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(ended)
                 : "r"(address), "r"(parity)
                 : "memory");
    return ended != 0;
  }
  // The same, but on sm_90 the hardware waits a while for it.
  __device__ bool ends_soon(int parity) const {
    if constexpr (!is_sm90_or_later) return has_ended(parity);
    uint32_t ended = 0;
    NYBBLE_SM90_ASM("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                    : "=r"(ended)
                    : "r"(address), "r"(parity)
                    : "memory");
    return ended != 0;
  }
  __device__ void wait(int parity) const {
    while (!ends_soon(parity)) {
      if constexpr (!is_sm90_or_later) __nanosleep(20);
    }
  }
  // sm_90: the same, where other CTAs of the cluster have written what is waited for.
  __device__ void wait_for_cluster(int parity) const {
    NYBBLE_SM90_ASM(
        "{ .reg .pred p; again: mbarrier.try_wait.parity.acquire.cluster.shared.b64 p, [%0], %1; @!p bra again; }"
        :
        : "r"(address), "r"(parity)
        : "memory");
  }
};

// sm_90: TMA and wgmma reach shared memory by a path of their own. This puts what they do next after the ordinary loads
// and stores that this thread has made, or has waited for at a barrier.
__device__ inline void fence_async_proxy() { NYBBLE_SM90_ASM("fence.proxy.async.shared::cta;" ::: "memory"); }

// sm_90: makes initialized barriers visible to TMA and the cluster.
__device__ inline void publish_barriers() { NYBBLE_SM90_ASM("fence.mbarrier_init.release.cluster;" ::: "memory"); }

}  // namespace nybble::impl::cuda::ptx
