// The blocks of GGUF's quantized types, byte for byte. Every uint16_t named a scale or an offset is an f16.
#pragma once

#include <array>
#include <cstdint>

namespace nybble::impl::formats {

template <size_t count>
using Bytes = std::array<uint8_t, count>;

// 2 * count codes: the first half in the low nibbles, and the second in the high ones.
template <size_t count>
struct SplitCodes {
  Bytes<count> bytes;
};

// Eight subscales and eight minimums of six bits. The last four of each borrow the spare bits of the first four.
struct SixBitPairs {
  int subscale(int i) const { return i < 4 ? bytes[i] & 63 : (bytes[i + 4] & 15) | bytes[i - 4] >> 6 << 4; }
  int minimum(int i) const { return i < 4 ? bytes[i + 4] & 63 : bytes[i + 4] >> 4 | bytes[i] >> 6 << 4; }

  Bytes<12> bytes;
};

// Blocks are read where they lie, at any address.
#pragma pack(push, 1)

// Also IQ4_NL's.
struct BlockQ4_0 {
  static constexpr int weights = 32;
  uint16_t scale;
  SplitCodes<16> codes;
};

struct BlockQ4_1 {
  static constexpr int weights = 32;
  uint16_t scale;
  uint16_t offset;
  SplitCodes<16> codes;
};

struct BlockQ4_K {
  static constexpr int weights = 256;
  uint16_t scale;
  uint16_t offset;
  SixBitPairs pairs;
  std::array<SplitCodes<32>, 4> codes;
};

struct BlockIQ4_XS {
  static constexpr int weights = 256;
  uint16_t scale;
  uint16_t high_subscale_bits;
  Bytes<4> low_subscale_bits;
  std::array<SplitCodes<16>, 8> codes;
};

struct BlockMXFP4 {
  static constexpr int weights = 32;
  uint8_t exponent;
  SplitCodes<16> codes;
};

struct BlockNVFP4 {
  static constexpr int weights = 64;
  Bytes<4> subscales;
  std::array<SplitCodes<8>, 4> codes;
};

struct BlockQ5_0 {
  static constexpr int weights = 32;
  uint16_t scale;
  Bytes<4> high_bits;
  SplitCodes<16> codes;
};

struct BlockQ5_1 {
  static constexpr int weights = 32;
  uint16_t scale;
  uint16_t offset;
  Bytes<4> high_bits;
  SplitCodes<16> codes;
};

struct BlockQ5_K {
  static constexpr int weights = 256;
  uint16_t scale;
  uint16_t offset;
  SixBitPairs pairs;
  Bytes<32> high_bits;
  std::array<SplitCodes<32>, 4> codes;
};

struct BlockQ6_K {
  static constexpr int weights = 256;
  std::array<SplitCodes<64>, 2> codes;
  std::array<Bytes<32>, 2> high_bits;
  std::array<int8_t, 16> subscales;
  uint16_t scale;
};

struct BlockQ8_0 {
  static constexpr int weights = 32;
  uint16_t scale;
  Bytes<32> codes;  // signed
};

#pragma pack(pop)

}  // namespace nybble::impl::formats
