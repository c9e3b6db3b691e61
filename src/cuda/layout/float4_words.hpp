// The bits of a word whose codes are E2M1 numbers: a sign s, an exponent E e, and a mantissa m.
//
// A bf16 wants them at bits 15, 8, 7 and 6. No four shifts of that pattern fill 16 bits, but three do not meet. So
// three registers of the operand are each one rotation and one mask away. The fourth takes the bits that are left, and
// one multiplication moves them all:
//
//   bit         15 14 13 12 11 10  9  8  7  6  5  4  3  2  1  0     of each half
//   register 0   s                    E  e  m
//   register 1               E  e  m                    S           rotate right by 3
//   register 2      E  e  m                    S                    rotate right by 6
//   register 3                                    e  m     s  E     multiply by 2^3 + 2^8 + 2^14
//
// An S is the sign of the code in the other half.
#pragma once

#include <bit>
#include <cstdint>

namespace nybble::impl::cuda {

// Calls move(mask, places) for each set of bits that goes so far left from a word of integer codes.
template <class Move>
constexpr void for_each_float4_move(const Move& move) {
  move(0x00070007, 6);
  move(0x00080008, 12);
  move(0x00700070, 5);
  move(0x00800080, 11);
  move(0x07000700, 4);
  move(0x08000800, 10);
  move(0x30003000, -9);
  move(0xc000c000, -14);
}

constexpr uint32_t to_float4_word(uint32_t nibbles) {
  uint32_t word = 0;
  for_each_float4_move([&](uint32_t mask, int places) { word |= std::rotl(nibbles & mask, places); });
  return word;
}

constexpr uint32_t from_float4_word(uint32_t word) {
  uint32_t nibbles = 0;
  for_each_float4_move([&](uint32_t mask, int places) { nibbles |= std::rotr(word, places) & mask; });
  return nibbles;
}

}  // namespace nybble::impl::cuda
