// All that depends on the width of a code: how a lane loads its codes and zero points, and how their bits become 16-bit
// numbers. The codecs and the kernels take the width as a parameter, and know nothing else of it.
#pragma once

#include "cuda/dequant/lookup.cuh"
#include "cuda/dequant/operand.cuh"

namespace nybble::impl::cuda {

template <int Bits>
struct Codes;

// The bit patterns 0 to 255 are evenly spaced numbers in both f16 and bf16, so a masked nibble is already a tiny
// multiple of its code. One fused multiply-add brings two of them to size and subtracts the zero point, exactly, with
// no conversion instruction.
template <>
struct Codes<4> {
  using Word = uint32_t;                  // a lane's eight codes of one step
  static constexpr int loaded_steps = 4;  // whose words come in one load
  static constexpr int middle = 8;        // the zero point of a matrix that has none

  // Within a chunk.
  __device__ static int word_offset(int tile, int step, int lane) { return 4 * Layout::word_index(tile, step, lane); }
  __device__ static int zeros_offset(int index) { return index / 2; }

  __device__ static void load(Word (&words)[loaded_steps], ptx::SharedAddress from) { ptx::load_words(words, from); }

  // One at a time, in the order of Layout::nibble_row and nibble_column.
  __device__ static int code(Word word, int index) { return word >> 4 * index & 15; }
  __device__ static int table_code(Word word, int index) { return code(word, Layout::table_nibble(index)); }
  __device__ static int zero(const std::byte* zeros, int index) {
    return get_nibble(reinterpret_cast<const uint8_t*>(zeros), index);
  }

  // The zero points of a lane's two rows of a tile, as they lie, and then as negated levels.
  __device__ static uint32_t load_tile_zeros(bool has_zeros, ptx::SharedAddress from) {
    return ptx::load_byte_or(has_zeros, from, 0x88);
  }
  template <class Operand>
  __device__ static typename Operand::Pair negated_tile_zeros(uint32_t zeros) {
    return negated_levels<Operand>(zeros * 0x1001, 0);
  }

  // The same for its four rows of a strip: of the first row and of the second, each for both tiles.
  template <class Operand>
  __device__ static void load_strip_zeros(bool has_zeros, ptx::SharedAddress from,
                                          typename Operand::Pair (&negated)[2]) {
    const uint32_t byte_per_tile = __byte_perm(ptx::load_half_word_or(has_zeros, from, 0x8888), 0, 0x4140);
    negated[0] = negated_levels<Operand>(byte_per_tile, 0);
    negated[1] = negated_levels<Operand>(byte_per_tile, 1);
  }

  // The bits of each code * multiplier + addend, with a multiplier and an addend for each of the word's two rows.
  template <class Operand, class Half>
  __device__ static void multiply_add(Word word, typename Operand::Pair multipliers, Half first_addend,
                                      Half second_addend, uint32_t (&operand)[4]) {
    using Pair = typename Operand::Pair;
    const uint32_t odd_bytes = word >> 8;
    const uint32_t nibbles[4] = {word & 0x000f000f, word & 0x00f000f0, odd_bytes & 0x000f000f, odd_bytes & 0x00f000f0};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Half multiplier = i % 2 == 0 ? multipliers.x : multipliers.y;
      const Half addend = i % 2 == 0 ? first_addend : second_addend;
      // The instruction repeats either half of an operand for free.
      reinterpret_cast<Pair&>(operand[i]) =
          __hfma2(as_pair<Operand>(nibbles[i]), Pair(multiplier, multiplier), Pair(addend, addend));
    }
  }

  // The multipliers that make levels of those bits, or weights if given scales. The second row's lie four places
  // higher.
  template <class Operand>
  __device__ static typename Operand::Pair magnifiers() {
    return as_pair<Operand>(Operand::high_magnifier << 16 | Operand::magnifier);
  }
  template <class Operand>
  __device__ static typename Operand::Pair magnified(const float (&scales)[2]) {
    return Operand::round(scales[0] * Operand::magnification, scales[1] * (Operand::magnification / 16));
  }

  // Minus `middle` for both rows: as levels, and as bits that are yet to be magnified.
  template <class Operand>
  __device__ static typename Operand::Pair minus_middle() {
    return as_pair<Operand>(+Operand::minus_eights);
  }
  template <class Operand>
  __device__ static typename Operand::Pair minus_middle_bits() {
    return as_pair<Operand>(0x8080'8008);
  }

  __device__ static void look_up(Word word, const SharedLookups& lookups, uint32_t (&levels)[4]) {
    lookups.levels(word, levels);
  }

 private:
  // Of the low or the high nibble in bytes 0 and 2.
  template <class Operand>
  __device__ static typename Operand::Pair negated_levels(uint32_t bytes, int nibble) {
    const uint32_t minus_magnifier = (nibble == 0 ? Operand::magnifier : Operand::high_magnifier) | 0x8000;
    return __hmul2(as_pair<Operand>(bytes & 0x000f000f << 4 * nibble), as_pair<Operand>(minus_magnifier * 0x10001));
  }
};

}  // namespace nybble::impl::cuda
