// Turns packed words of integer codes into tensor-core operands, with no conversion instruction.
//
// The bit patterns 0 to 255 are evenly spaced numbers in both f16 and bf16, so a masked nibble is already a tiny
// multiple of its code. One fused multiply-add brings two of them to size and subtracts the zero point, exactly.
#pragma once

#include "cuda/dequant/operand.cuh"

namespace nybble::impl::cuda {

// Of the low or the high nibble in bytes 0 and 2.
template <class Operand>
__device__ typename Operand::Pair negated_levels(uint32_t bytes, int nibble) {
  const uint32_t minus_magnifier = (nibble == 0 ? Operand::magnifier : Operand::high_magnifier) | 0x8000;
  return __hmul2(as_pair<Operand>(bytes & 0x000f000f << 4 * nibble), as_pair<Operand>(minus_magnifier * 0x10001));
}

// nibble * multiplier + addend, with a multiplier and an addend for each of a word's two rows.
template <class Operand, class Half>
__device__ void fuse_nibbles(uint32_t word, typename Operand::Pair multipliers, Half first_addend, Half second_addend,
                             uint32_t (&operand)[4]) {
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

// A word of codes, less the zero points of its two rows.
template <class Operand, class Half>
__device__ void dequantize_levels(uint32_t word, Half first_minus_zero, Half second_minus_zero, uint32_t (&levels)[4]) {
  const auto magnifiers = as_pair<Operand>(Operand::high_magnifier << 16 | Operand::magnifier);
  fuse_nibbles<Operand>(word, magnifiers, first_minus_zero, second_minus_zero, levels);
}

template <class Operand>
__device__ void dequantize_centred_levels(uint32_t word, uint32_t (&levels)[4]) {
  const auto minus_eights = as_pair<Operand>(+Operand::minus_eights);
  dequantize_levels<Operand>(word, minus_eights.x, minus_eights.y, levels);
}

}  // namespace nybble::impl::cuda
