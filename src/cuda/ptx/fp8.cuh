// E4M3 numbers, which need sm_89. For older GPUs these compile to nothing, and no plan takes them.
#pragma once

#include <cstdint>

namespace nybble::impl::cuda::ptx {

#if __CUDA_ARCH__ >= 890
inline constexpr bool has_fp8 = true;
#define NYBBLE_SM89_ASM(...) asm(__VA_ARGS__)
#else
inline constexpr bool has_fp8 = false;
#define NYBBLE_SM89_ASM(...)
#endif

// Two pairs of f16 numbers as four bytes. Both of these round to nearest even, stop at 448, and keep a NaN.
__device__ inline uint32_t round_to_e4m3(uint32_t low_pair, uint32_t high_pair) {
  uint32_t bytes = 0;
  NYBBLE_SM89_ASM(
      "{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f16x2 low, %1; cvt.rn.satfinite.e4m3x2.f16x2 high, %2;"
      "  mov.b32 %0, {low, high}; }"
      : "=r"(bytes)
      : "r"(low_pair), "r"(high_pair));
  return bytes;
}

__device__ inline uint32_t round_to_e4m3(float4 values) {
  uint32_t bytes = 0;
  NYBBLE_SM89_ASM(
      "{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
      "  mov.b32 %0, {low, high}; }"
      : "=r"(bytes)
      : "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w));
  return bytes;
}

// sums (16 x 8) += a (16 x 32) * b (32 x 8)
__device__ inline void mma_e4m3(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  NYBBLE_SM89_ASM(
      "mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

#undef NYBBLE_SM89_ASM

}  // namespace nybble::impl::cuda::ptx
