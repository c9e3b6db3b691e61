// What needs sm_90. Of the other instructions in this folder, most need sm_80.
#pragma once

namespace nybble::impl::cuda::ptx {

// Bulk copies, clusters and overlap of launches need sm_90. For older GPUs, functions marked sm_90 compile to nothing:
// no plan for them has bulk copies or a cluster, and their launches wait for each other anyway.
#if __CUDA_ARCH__ >= 900
inline constexpr bool has_hopper_features = true;
#define NYBBLE_HOPPER_ASM(...) asm volatile(__VA_ARGS__)
#else
inline constexpr bool has_hopper_features = false;
#define NYBBLE_HOPPER_ASM(...)
#endif

}  // namespace nybble::impl::cuda::ptx
