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

// Codes of any width follow each other in the same way, from the lowest bit up.
constexpr int64_t bytes_of_codes(int64_t codes, int bits) { return (codes * bits + 7) / 8; }

constexpr int get_code(const uint8_t* bytes, int64_t index, int bits) {
  const uint8_t* first = bytes + index * bits / 8;
  const int shift = static_cast<int>(index * bits % 8);
  return (first[0] | (shift + bits > 8 ? first[1] << 8 : 0)) >> shift & ((1 << bits) - 1);
}

constexpr void set_code(uint8_t* bytes, int64_t index, int bits, int value) {
  uint8_t* first = bytes + index * bits / 8;
  const int shift = static_cast<int>(index * bits % 8);
  const int kept = ~(((1 << bits) - 1) << shift);
  first[0] = static_cast<uint8_t>((first[0] & kept) | value << shift);
  if (shift + bits > 8) first[1] = static_cast<uint8_t>((first[1] & kept >> 8) | value >> (8 - shift));
}

}  // namespace nybble::impl
