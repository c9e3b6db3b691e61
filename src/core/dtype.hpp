// Element types, and their conversions on the host.
#pragma once

#include <nybble/types.h>

#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>

namespace nybble::impl {

enum class DType : nybble_dtype {
  f32 = NYBBLE_F32,
  f16 = NYBBLE_F16,
  bf16 = NYBBLE_BF16,
  f64 = NYBBLE_F64,
  e4m3 = NYBBLE_E4M3
};

// A hexadecimal digit for each type holds the logarithm. Comparisons would cost kernels a register.
constexpr int size_of(DType dtype) { return 1 << (0x031120 >> 4 * (static_cast<int>(dtype) & 7) & 3); }
static_assert(size_of(DType::f64) == 8 && size_of(DType::f32) == 4 && size_of(DType::f16) == 2 &&
              size_of(DType::bf16) == 2 && size_of(DType::e4m3) == 1);

constexpr const char* name_of(DType dtype) {
  if (dtype == DType::e4m3) return "e4m3";
  return dtype == DType::f64 ? "f64" : dtype == DType::f32 ? "f32" : dtype == DType::f16 ? "f16" : "bf16";
}

// The types that kernels read and write.
constexpr bool is_kernel_type(DType dtype) {
  return dtype == DType::f32 || dtype == DType::f16 || dtype == DType::bf16;
}

inline float bf16_to_float(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

inline uint16_t float_to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if (std::isnan(value)) return static_cast<uint16_t>(bits >> 16 | 0x40);
  return static_cast<uint16_t>((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

inline float f16_to_float(uint16_t bits) {
  const uint32_t sign = uint32_t{bits & 0x8000U} << 16;
  const uint32_t magnitude = bits & 0x7fffU;
  if (magnitude < 0x400) return std::copysign(static_cast<float>(magnitude) * 0x1p-24F, std::bit_cast<float>(sign));
  const uint32_t exponent_gap = magnitude >= 0x7c00 ? 255 - 31 : 127 - 15;
  return std::bit_cast<float>(sign | ((magnitude << 13) + (exponent_gap << 23)));
}

inline uint16_t float_to_f16(float value) {
  const uint32_t sign = std::bit_cast<uint32_t>(value) >> 16 & 0x8000;
  const float magnitude = std::fabs(value);
  if (std::isnan(value)) return static_cast<uint16_t>(sign | 0x7e00);
  if (magnitude >= 65520.0F) return static_cast<uint16_t>(sign | 0x7c00);
  // Floats near 0.5 are 2^-24 apart, as f16's subnormals are, so the addition does the rounding.
  if (magnitude < 0x1p-14F) return static_cast<uint16_t>(sign | (std::bit_cast<uint32_t>(magnitude + 0.5F) & 0x7ff));
  const uint32_t bits = std::bit_cast<uint32_t>(magnitude) - ((127 - 15) << 23);
  return static_cast<uint16_t>(sign | (bits + 0xfff + (bits >> 13 & 1)) >> 13);
}

// E4M3's low seven bits line up with the top of an f16 whose exponent is 8 too small, subnormals included. All ones is
// NaN.
inline constexpr float e4m3_per_f16 = 0x1p8F;
constexpr uint16_t e4m3_as_small_f16(uint8_t bits) {
  return static_cast<uint16_t>((bits & 0x7f) == 0x7f ? 0x7e00 : (bits & 0x80) << 8 | (bits & 0x7f) << 7);
}
inline float e4m3_to_float(uint8_t bits) { return f16_to_float(e4m3_as_small_f16(bits)) * e4m3_per_f16; }

inline constexpr float max_e4m3 = 448;

inline uint8_t float_to_e4m3(float value) {
  if (!std::isfinite(value)) return 0x7f;
  const float magnitude = std::fmin(std::fabs(value), max_e4m3);
  const int exponent = std::ilogb(std::fmax(magnitude, 0x1p-6F));
  const auto eighths = static_cast<int>(std::nearbyint(std::ldexp(magnitude, 3 - exponent)));
  return static_cast<uint8_t>((std::signbit(value) ? 0x80 : 0) + 8 * (exponent + 6) + eighths);
}

// Narrows to an odd last bit, so that a second rounding to fewer bits gives what a single one would.
inline float round_to_odd(double value) {
  const auto nearest = static_cast<float>(value);
  if (nearest == value || std::isnan(value)) return nearest;
  const uint32_t truncated = std::bit_cast<uint32_t>(nearest) - (std::fabs(nearest) > std::fabs(value) ? 1 : 0);
  return std::bit_cast<float>(truncated | 1);
}

template <class Value>
Value load_unaligned(const void* array, int64_t index = 0) {
  Value value;
  std::memcpy(&value, static_cast<const std::byte*>(array) + index * int64_t{sizeof value}, sizeof value);
  return value;
}

template <class Value>
void store_unaligned(void* array, int64_t index, Value value) {
  std::memcpy(static_cast<std::byte*>(array) + index * int64_t{sizeof value}, &value, sizeof value);
}

// Real is float or double.
template <class Real = float>
Real load(DType dtype, const void* array, int64_t index) {
  switch (dtype) {
    case DType::f16: return f16_to_float(load_unaligned<uint16_t>(array, index));
    case DType::bf16: return bf16_to_float(load_unaligned<uint16_t>(array, index));
    case DType::f32: return load_unaligned<float>(array, index);
    case DType::e4m3: return e4m3_to_float(load_unaligned<uint8_t>(array, index));
    default: return static_cast<Real>(load_unaligned<double>(array, index));
  }
}

inline void store(DType dtype, void* array, int64_t index, float value) {
  switch (dtype) {
    case DType::f16: return store_unaligned(array, index, float_to_f16(value));
    case DType::bf16: return store_unaligned(array, index, float_to_bf16(value));
    case DType::f32: return store_unaligned(array, index, value);
    case DType::e4m3: return store_unaligned(array, index, float_to_e4m3(value));
    default: return store_unaligned<double>(array, index, value);
  }
}

inline void store(DType dtype, void* array, int64_t index, double value) {
  if (dtype == DType::f64) return store_unaligned(array, index, value);
  store(dtype, array, index, dtype == DType::f32 ? static_cast<float>(value) : round_to_odd(value));
}

}  // namespace nybble::impl
