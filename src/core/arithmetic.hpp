#pragma once

#include <cstdint>

namespace nybble::impl {

template <class Integer>
constexpr Integer ceil_div(Integer value, Integer divisor) {
  return (value + divisor - 1) / divisor;
}

template <class Integer>
constexpr Integer round_up(Integer value, Integer multiple) {
  return ceil_div(value, multiple) * multiple;
}

// Two nibbles share a byte, the first in its low half.
constexpr int64_t nibble_bytes(int64_t nibbles) { return (nibbles + 1) / 2; }

constexpr int get_nibble(const uint8_t* bytes, int64_t index) { return bytes[index / 2] >> (index % 2 * 4) & 15; }

constexpr void set_nibble(uint8_t* bytes, int64_t index, int value) {
  const int shift = static_cast<int>(index % 2) * 4;
  bytes[index / 2] = static_cast<uint8_t>((bytes[index / 2] & (0xf0 >> shift)) | value << shift);
}

}  // namespace nybble::impl
