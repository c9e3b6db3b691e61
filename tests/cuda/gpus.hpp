#pragma once

#include "cuda/plan/plan.hpp"

namespace nybble::impl::cuda {

// As if its SMs were in GPCs of one size, with a smaller one left over.
constexpr Gpu with_gpcs(Gpu gpu, int gpc_sms) {
  for (int ctas = 1; ctas <= max_ctas_per_sm; ++ctas) {
    for (int size = 2; size <= max_split_k; ++size) {
      gpu.clusters[ctas - 1][size - 2] = gpu.sms / gpc_sms * (gpc_sms * ctas / size) + gpu.sms % gpc_sms * ctas / size;
    }
  }
  return gpu;
}

inline constexpr Gpu t4{Arch::fallback, 40, 64 * 1024, 201, 1590};
inline constexpr Gpu a100{Arch::ampere, 108, 164 * 1024, 1446, 1410};
inline constexpr Gpu rtx_3060{Arch::ampere, 28, 100 * 1024, 203, 1777};
inline constexpr Gpu rtx_3090{Arch::ampere, 82, 100 * 1024, 552, 1695};
inline constexpr Gpu rtx_4090{Arch::ampere, 128, 100 * 1024, 400, 2520};
inline constexpr Gpu h100 = with_gpcs({Arch::hopper, 132, 228 * 1024, 1693, 1980}, 16);
inline constexpr Gpu b200 = with_gpcs({Arch::blackwell, 148, 228 * 1024, 4070, 1965}, 20);
inline constexpr Gpu rtx_5090 = with_gpcs({Arch::blackwell, 170, 100 * 1024, 744, 2407}, 16);
inline constexpr Gpu tiny{Arch::ampere, 2, 100 * 1024, 64, 1000};
inline constexpr Gpu small_gpcs = with_gpcs({Arch::hopper, 12, 228 * 1024, 200, 1980}, 6);
inline constexpr std::array tensor_core_gpus{a100, rtx_3060, rtx_4090, h100, b200, rtx_5090, tiny, small_gpcs};

inline Problem problem_of(int64_t n, int64_t k, int64_t m) {
  return {Layout({n, k, 128, count_groups(k, 128), DType::f16}), m, DType::bf16, XAccess::copied, false, 0};
}

}  // namespace nybble::impl::cuda
