// The one-byte numbers that refine a scale which several groups share.
#pragma once

#include <nybble/matrix.h>

#include <bit>
#include <cstdint>

#include "core/dtype.hpp"

namespace nybble::impl {

enum class Subscale : nybble_subscale_type {
  none = NYBBLE_SUBSCALE_NONE,
  int8 = NYBBLE_SUBSCALE_INT8,
  e4m3 = NYBBLE_SUBSCALE_E4M3,
  e8m0 = NYBBLE_SUBSCALE_E8M0
};

// 2^(bits - 127), which for 0 is subnormal and for 255 infinite.
inline float e8m0_to_float(uint8_t bits) { return std::bit_cast<float>(bits == 0 ? 1 << 22 : int32_t{bits} << 23); }

inline float subscale_value(Subscale type, uint8_t bits) {
  switch (type) {
    case Subscale::e4m3: return e4m3_to_float(bits);
    case Subscale::e8m0: return e8m0_to_float(bits);
    default: return static_cast<int8_t>(bits);
  }
}

}  // namespace nybble::impl
