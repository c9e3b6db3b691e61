// The special-function unit.
#pragma once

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

}  // namespace nybble::impl::cuda::ptx
