// The special-function unit.
#pragma once

#include <cstdint>

namespace nybble::impl::cuda::ptx {

// Within one unit in the last place, and exact for a power of two. A true division would be a call.
__device__ inline float reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

__device__ inline float power_of_two(float exponent) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(exponent));
  return exponent;
}

// Bytes `first` and `first` + 2 of a word, as signed 16-bit numbers.
__device__ inline uint32_t sign_extend_bytes(uint32_t word, int first) {
  uint32_t halves;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(halves) : "r"(word), "r"(0xa280 + 0x1111 * first));
  return halves;
}

// Replaces the values by a word's two f16 numbers, with no branch.
__device__ inline void widen_f16_if(bool widen, uint32_t word, float (&values)[2]) {
  asm("{ .reg .pred p; .reg .b16 low, high; setp.ne.b32 p, %3, 0; mov.b32 {low, high}, %2;"
      "  @p cvt.f32.f16 %0, low; @p cvt.f32.f16 %1, high; }"
      : "+f"(values[0]), "+f"(values[1])
      : "r"(word), "r"(static_cast<int>(widen)));
}

}  // namespace nybble::impl::cuda::ptx
