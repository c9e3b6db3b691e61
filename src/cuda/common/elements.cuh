// Elements whose type is known only at run time.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "core/view.hpp"

namespace nybble::impl::cuda {

__device__ inline float to_float(DType /*dtype*/, float value) { return value; }
__device__ inline float to_float(DType dtype, uint16_t bits) {
  return dtype == DType::f16 ? __half2float(__ushort_as_half(bits)) : __uint_as_float(uint32_t{bits} << 16);
}
__device__ inline float to_float(DType /*dtype*/, uint8_t bits) {
  return __half2float(__ushort_as_half(e4m3_as_small_f16(bits))) * e4m3_per_f16;
}

__device__ inline float load_element(DType dtype, const void* array, int64_t index) {
  if (dtype == DType::f32) return static_cast<const float*>(array)[index];
  return to_float(dtype, static_cast<const uint16_t*>(array)[index]);
}

__device__ inline uint16_t to_16_bits(bool f16, float value) {
  const uint16_t as_f16 = __half_as_ushort(__float2half(value));
  const uint16_t as_bf16 = __bfloat16_as_ushort(__float2bfloat16(value));
  return f16 ? as_f16 : as_bf16;
}

// Two numbers of a 16-bit type.
__device__ inline uint32_t to_word(DType dtype, float2 values) {
  const __half2 as_f16 = __float22half2_rn(values);
  const __nv_bfloat162 as_bf16 = __float22bfloat162_rn(values);
  return dtype == DType::f16 ? reinterpret_cast<const uint32_t&>(as_f16) : reinterpret_cast<const uint32_t&>(as_bf16);
}
__device__ inline float2 to_floats(DType dtype, uint32_t word) {
  return dtype == DType::f16 ? __half22float2(reinterpret_cast<const __half2&>(word))
                             : __bfloat1622float2(reinterpret_cast<const __nv_bfloat162&>(word));
}

__device__ inline float rounded(DType dtype, float value) {
  return dtype == DType::f32 ? value : to_float(dtype, to_16_bits(dtype == DType::f16, value));
}

__device__ inline float load_element(const View& view, int64_t row, int64_t column) {
  return load_element(view.dtype, view.data, row * view.row_stride + column);
}

__device__ inline void store_element(const View& view, int64_t row, int64_t column, float value) {
  if (view.dtype == DType::f32) {
    reinterpret_cast<float*>(view.row(row))[column] = value;
  } else {
    reinterpret_cast<uint16_t*>(view.row(row))[column] = to_16_bits(view.dtype == DType::f16, value);
  }
}

}  // namespace nybble::impl::cuda
