// What needs sm_90. Of the other instructions in this folder, most need sm_80.
#pragma once

namespace nybble::impl::cuda::ptx {

// TMA, clusters and PDL need sm_90. For older GPUs, functions marked sm_90 compile to nothing:
// no plan for them has TMA or a cluster, and their launches wait for each other anyway.
#if __CUDA_ARCH__ >= 900
inline constexpr bool is_sm90_or_later = true;
#define NYBBLE_SM90_ASM(...) asm volatile(__VA_ARGS__)
#else
inline constexpr bool is_sm90_or_later = false;
#define NYBBLE_SM90_ASM(...)
#endif

inline constexpr bool has_tma = is_sm90_or_later;
inline constexpr bool has_clusters = is_sm90_or_later;

}  // namespace nybble::impl::cuda::ptx
