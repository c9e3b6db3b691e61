// The two types in which tensor cores take weights and x.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

#include "core/operation.hpp"
#include "cuda/ptx/mma.cuh"

namespace nybble::impl::cuda {

// A level of 1 is dequantized as 1 / unit, which is `magnification` times the type's smallest number.
//
// Where weights are rounded to the type, a row's largest scale is first brought within a window of exponents. For f16
// that is the top of its range. For bf16 it is wide, because the sums must stay in range too.
struct F16 {
  using Pair = __half2;
  static constexpr bool is_f16 = true;
  static constexpr float unit = 0x1p9F;
  static constexpr float magnification = 0x1p15F;
  static constexpr uint32_t magnifier = 0x7800;       // its bits
  static constexpr uint32_t high_magnifier = 0x6800;  // a sixteenth of it, for the high nibble of a byte
  static constexpr uint32_t ones = 0x1800'1800;       // two levels of 1
  static constexpr uint32_t minus_eights = 0xa400'a400;
  static constexpr int least_scale_exponent = 14;
  static constexpr int most_scale_exponent = 14;

  __device__ static Pair round(float first, float second) { return __floats2half2_rn(first, second); }
  __device__ static void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    ptx::mma_f16(sums, a, b0, b1);
  }
};

struct BF16 {
  using Pair = __nv_bfloat162;
  static constexpr bool is_f16 = false;
  static constexpr float unit = sum_unit;
  static_assert(unit == 0x1p11F);
  static constexpr float magnification = 0x1p122F;
  static constexpr uint32_t magnifier = 0x7c80;
  static constexpr uint32_t high_magnifier = 0x7a80;
  static constexpr uint32_t ones = 0x3a00'3a00;
  static constexpr uint32_t minus_eights = 0xbb80'bb80;
  static constexpr int least_scale_exponent = -64;
  static constexpr int most_scale_exponent = 4;  // so that it can be magnified

  __device__ static Pair round(float first, float second) { return __floats2bfloat162_rn(first, second); }
  __device__ static void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    ptx::mma_bf16(sums, a, b0, b1);
  }
};

template <class Operand>
__device__ typename Operand::Pair as_pair(uint32_t bits) {
  return reinterpret_cast<const typename Operand::Pair&>(bits);
}

// totals += factor * sums, for a lane's share of 16 x 8 results and a factor for each of its two rows.
__device__ inline void add_scaled(const float* factors, const float (&sums)[4], float (&totals)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) totals[i] = __fmaf_rn(factors[i / 2], sums[i], totals[i]);
}

}  // namespace nybble::impl::cuda
