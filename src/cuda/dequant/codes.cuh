// All that depends on the width of a code: how a lane loads its codes and zero points, and how their bits become 16-bit
// numbers. The codecs and the kernels take the width as a parameter, and know nothing else of it.
#pragma once

#include "core/wide_codes.hpp"
#include "cuda/dequant/lookup.cuh"
#include "cuda/dequant/operand.cuh"

namespace nybble::impl::cuda {

template <int Bits>
struct Codes;

// An operand's registers alternate between its two rows.
template <class Operand, class Half>
__device__ void multiply_add_rows(const uint32_t (&bits)[4], typename Operand::Pair multipliers, Half first_addend,
                                  Half second_addend, uint32_t (&operand)[4]) {
  using Pair = typename Operand::Pair;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const Half multiplier = i % 2 == 0 ? multipliers.x : multipliers.y;
    const Half addend = i % 2 == 0 ? first_addend : second_addend;
    // The instruction repeats either half of an operand for free.
    reinterpret_cast<Pair&>(operand[i]) =
        __hfma2(as_pair<Operand>(bits[i]), Pair(multiplier, multiplier), Pair(addend, addend));
  }
}

// The bit patterns 0 to 255 are evenly spaced numbers in both f16 and bf16, so a masked nibble is already a tiny
// multiple of its code. One fused multiply-add brings two of them to size and subtracts the zero point, exactly, with
// no conversion instruction.
template <>
struct Codes<4> {
  static constexpr int bits = 4;
  using Word = uint32_t;                  // a lane's eight codes of one step
  static constexpr int loaded_steps = 4;  // whose words come in one load

  // Within a chunk.
  __device__ static int word_offset(int tile, int step, int lane) { return 4 * Layout::word_index(tile, step, lane); }
  __device__ static int zeros_offset(int index) { return index / 2; }

  __device__ static void load(Word (&words)[loaded_steps], ptx::SharedAddress from) { ptx::load_words(words, from); }

  // The same for one step, from global memory.
  __device__ static Word read(const std::byte* chunk, int tile, int step, int lane) {
    return *reinterpret_cast<const Word*>(chunk + word_offset(tile, step, lane));
  }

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
    const uint32_t odd_bytes = word >> 8;
    multiply_add_rows<Operand>({word & 0x000f000f, word & 0x00f000f0, odd_bytes & 0x000f000f, odd_bytes & 0x00f000f0},
                               multipliers, first_addend, second_addend, operand);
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

  // Minus the middle code for both rows: as levels, and as bits that are yet to be magnified.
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

// A wide code is the top bits of a byte, and so a high nibble with a fraction. The same multiply-add serves it, and
// gives levels in sixteenths.
template <int Bits>
struct Codes {
  static constexpr int bits = Bits;
  using Word = uint2;
  static constexpr int loaded_steps = Bits == 5 ? 4 : 2;

  __device__ static int word_offset(int tile, int step, int lane) {
    return 4 * Layout::wide_word_index(Bits, tile, step * Bits / 4, lane);
  }
  __device__ static int zeros_offset(int index) { return index; }

  __device__ static void load(Word (&words)[loaded_steps], ptx::SharedAddress from) {
    uint32_t stored[loaded_words];
    if constexpr (Bits == 8) {
      ptx::load_words(stored, from);
    } else {
#pragma unroll
      for (int i = 0; i < loaded_words; ++i)
        stored[i] = ptx::load_word(from + 4 * Layout::wide_word_index(Bits, 0, i, 0));
    }
    expand(stored, words);
  }

  __device__ static Word read(const std::byte* chunk, int tile, int step, int lane) {
    const auto* from =
        reinterpret_cast<const uint32_t*>(chunk + word_offset(tile, step / loaded_steps * loaded_steps, lane));
    uint32_t stored[loaded_words];
#pragma unroll
    for (int i = 0; i < loaded_words; ++i) stored[i] = from[Layout::wide_word_index(Bits, 0, i, 0)];
    Word words[loaded_steps];
    expand(stored, words);
    Word word = words[0];
#pragma unroll
    for (int i = 1; i < loaded_steps; ++i) word = step % loaded_steps == i ? words[i] : word;
    return word;
  }

  __device__ static int code(Word word, int index) {
    return ((index / 2 % 2 == 0 ? word.x : word.y) >> 8 * (index % 2 + index / 4 * 2) & 0xff) >> Run::spare_bits;
  }
  __device__ static int zero(const std::byte* zeros, int index) { return static_cast<int>(zeros[index]); }

  // In the top bits of their bytes, like codes.
  __device__ static uint32_t load_tile_zeros(bool has_zeros, ptx::SharedAddress from) {
    return ptx::load_half_word_or(has_zeros, from, 0x8080 >> Run::spare_bits) << Run::spare_bits;
  }
  template <class Operand>
  __device__ static typename Operand::Pair negated_tile_zeros(uint32_t zeros) {
    return __hmul2(as_pair<Operand>(__byte_perm(zeros, 0, 0x4140)), __hneg2(magnifiers<Operand>()));
  }

  template <class Operand, class Half>
  __device__ static void multiply_add(Word word, typename Operand::Pair multipliers, Half first_addend,
                                      Half second_addend, uint32_t (&operand)[4]) {
    constexpr uint32_t mask = Run::code_mask & 0x00ff00ff;
    const auto odd_bytes = [](uint32_t bytes) { return Bits == 8 ? __byte_perm(bytes, 0, 0x4341) : bytes >> 8 & mask; };
    multiply_add_rows<Operand>({word.x & mask, odd_bytes(word.x), word.y & mask, odd_bytes(word.y)}, multipliers,
                               first_addend, second_addend, operand);
  }

  template <class Operand>
  __device__ static typename Operand::Pair magnifiers() {
    return as_pair<Operand>(Operand::high_magnifier * 0x10001);
  }
  template <class Operand>
  __device__ static typename Operand::Pair magnified(const float (&scales)[2]) {
    return Operand::round(scales[0] * (Operand::magnification / 16), scales[1] * (Operand::magnification / 16));
  }

  template <class Operand>
  __device__ static typename Operand::Pair minus_middle() {
    return as_pair<Operand>(+Operand::minus_eights);
  }
  template <class Operand>
  __device__ static typename Operand::Pair minus_middle_bits() {
    return as_pair<Operand>(0x8080'8080);
  }

 private:
  using Run = WideRun<Bits>;
  static constexpr int loaded_words = loaded_steps * Bits / 4;

  __device__ static void expand(const uint32_t (&stored)[loaded_words], Word (&words)[loaded_steps]) {
    uint32_t bytes[2 * loaded_steps] = {};
#pragma unroll
    for (int run = 0; run < loaded_words / Run::stored_words; ++run) {
      Run::expand(stored + run * Run::stored_words, bytes + run * Run::words);
    }
#pragma unroll
    for (int i = 0; i < loaded_steps; ++i) words[i] = {bytes[2 * i], bytes[2 * i + 1]};
  }
};

}  // namespace nybble::impl::cuda
