// Clusters: CTAs that run at the same time, and can write to each other's shared memory.
#pragma once

#include "cuda/ptx/mbarrier.cuh"

namespace nybble::impl::cuda::ptx {

// sm_90: a barrier over all the cluster's threads, which orders only what publish_barriers has published.
__device__ inline void sync_cluster() {
  NYBBLE_SM90_ASM("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// sm_90: stores to the same address in another CTA of the cluster, and counts the bytes at that CTA's barrier.
__device__ inline void send(int rank, SharedAddress to, const float (&values)[4], Barrier done) {
  NYBBLE_SM90_ASM(
      "{ .reg .b32 to, done; mapa.shared::cluster.u32 to, %1, %0; mapa.shared::cluster.u32 done, %2, %0;"
      "  st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [to], {%3, %4, %5, %6}, [done]; }"
      :
      : "r"(rank), "r"(to), "r"(done.address), "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3])
      : "memory");
}

}  // namespace nybble::impl::cuda::ptx
