// Codes of more than four bits: how a matrix holds them, and how every backend stores them.
//
// A kernel wants each code in the top bits of a byte, where all widths look like a nibble with a fraction. Five or six
// bits leave some to spare, so a run of such words is stored in fewer. The first words stay whole, and the codes of the
// others are cut up among their spare bits. Each byte of a word is treated alike. With six bits:
//
//   a kernel's words   aaaaaa..   bbbbbb..   cccccc..   zzyyxx..
//   stored             aaaaaaxx   bbbbbbyy   cccccczz
//
// So most codes take one mask to get back. Two or three bits would fit the same scheme.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <span>
#include <type_traits>

namespace nybble::impl {

// Word is 32 bits, or a vector of those.
template <int Bits>
struct WideRun {
  static constexpr int spare_bits = 8 - Bits;
  static constexpr int words = 8 / std::gcd(Bits, 8);
  static constexpr int stored_words = Bits / std::gcd(Bits, 8);
  static constexpr uint32_t code_mask = (0xff << spare_bits & 0xff) * 0x01010101U;

  // The spare bits of the results are left as they fall: `code_mask` clears them.
  template <class Word>
  [[gnu::always_inline]] static constexpr void expand(const Word* stored, Word* bytes) {
    for (int i = 0; i < stored_words; ++i) bytes[i] = stored[i];
    for (int i = stored_words; i < words; ++i) {
      for (int from = 0; from < stored_words; ++from) {
        const Piece piece(i, from);
        if (piece.mask == 0) continue;
        const Word moved = stored[from] << piece.shift;
        bytes[i] = piece.is_first ? moved : (bytes[i] & ~piece.mask) | (moved & piece.mask);
      }
    }
  }

  template <class Word>
  [[gnu::always_inline]] static constexpr void compress(const Word* bytes, Word* stored) {
    for (int to = 0; to < stored_words; ++to) {
      stored[to] = bytes[to] & code_mask;
      for (int i = stored_words; i < words; ++i) {
        if (const Piece piece(i, to); piece.mask != 0) stored[to] |= (bytes[i] & piece.mask) >> piece.shift;
      }
    }
  }

 private:
  // What one stored word holds of a word that was cut up. The spare bits form one stream, in which those codes follow
  // each other.
  struct Piece {
    constexpr Piece(int word, int stored_word) {
      const int code_start = (word - stored_words) * Bits;
      const int first = std::max(code_start, stored_word * spare_bits) - code_start;
      const int end = std::min(code_start + Bits, (stored_word + 1) * spare_bits) - code_start;
      if (first >= end) return;
      mask = (((1U << end) - (1U << first)) << spare_bits) * 0x01010101U;
      shift = (stored_word + 1) * spare_bits - code_start;
      is_first = first == 0;
    }

    uint32_t mask = 0;  // in the word that was cut up
    int shift = 0;
    bool is_first = false;
  };
};

// Calls visit(width) with the width as a type.
template <class Visit>
[[gnu::always_inline]] inline void with_wide_bits(int bits, const Visit& visit) {
  if (bits == 5) return visit(std::integral_constant<int, 5>());
  if (bits == 6) return visit(std::integral_constant<int, 6>());
  visit(std::integral_constant<int, 8>());
}

// Between the stream of bits that is a matrix's row, and a byte for each code. The stream starts on a byte.
void unpack_codes(const uint8_t* stream, int bits, std::span<uint8_t> codes);
void pack_codes(std::span<const uint8_t> codes, int bits, uint8_t* stream);

}  // namespace nybble::impl
