// Turns packed words of the integer-zero-point family into tensor-core operands, with no conversion instruction.
//
// The bit patterns 0 to 255 are evenly spaced numbers in both f16 and bf16, so a masked nibble is already a tiny
// multiple of its code. One fused multiply-add brings two of them to size and subtracts the zero point, exactly.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

#include "core/operation.hpp"
#include "cuda/layout.hpp"
#include "cuda/ptx.cuh"

namespace nybble::impl::cuda {

// The operand types. A level of 1 is decoded as 1 / unit, which is `magnifier` times the type's smallest number.
//
// Where weights are rounded to the type, a row's largest scale is first brought within a window of exponents. For f16
// that is the top of its range. For bf16 it is wide, because the sums must stay in range too.
struct F16 {
  using Pair = __half2;
  static constexpr bool is_f16 = true;
  static constexpr float unit = 0x1p9F;
  static constexpr uint32_t magnifier = 0x7800;       // 2^15
  static constexpr uint32_t high_magnifier = 0x6800;  // a sixteenth of it, for the high nibble of a byte
  static constexpr int least_scale_exponent = 14;
  static constexpr int most_scale_exponent = 14;

  __device__ static Pair round(float first, float second) { return __floats2half2_rn(first, second); }
  __device__ static void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    ptx::mma_f16(sums, a, b0, b1);
  }
};

struct BF16 {
  using Pair = __nv_bfloat162;
  static constexpr bool is_f16 = false;
  static constexpr float unit = sum_unit;
  static_assert(unit == 0x1p11F);
  static constexpr uint32_t magnifier = 0x7c80;  // 2^122
  static constexpr uint32_t high_magnifier = 0x7a80;
  static constexpr int least_scale_exponent = -64;
  static constexpr int most_scale_exponent = 4;  // so that it can be magnified

  __device__ static Pair round(float first, float second) { return __floats2bfloat162_rn(first, second); }
  __device__ static void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    ptx::mma_bf16(sums, a, b0, b1);
  }
};

template <class Operand>
__device__ typename Operand::Pair as_pair(uint32_t bits) {
  return reinterpret_cast<const typename Operand::Pair&>(bits);
}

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
__device__ void decode_levels(uint32_t word, Half first_minus_zero, Half second_minus_zero, uint32_t (&levels)[4]) {
  const auto magnifiers = as_pair<Operand>(Operand::high_magnifier << 16 | Operand::magnifier);
  fuse_nibbles<Operand>(word, magnifiers, first_minus_zero, second_minus_zero, levels);
}

// For the decode kernel: one group at a time of a lane's four rows: two in each tile of a strip.
template <class Operand>
class IntegerDecoder {
 public:
  __device__ IntegerDecoder(const Layout& layout, int lane)
      : f32_scales_(layout.scale_type == DType::f32),
        f16_scales_(layout.scale_type == DType::f16),
        has_zeros_(layout.has_zeros),
        slot_scale_bytes_(strip_rows * size_of(layout.scale_type)),
        scales_offset_(chunk_code_bytes +
                       Layout::group_index(0, Layout::nibble_row(lane, 0)) * size_of(layout.scale_type)),
        zeros_offset_(layout.zeros_offset + Layout::group_index(0, Layout::nibble_row(lane, 0)) / 2) {}

  // A group's zeros are needed from its first step, and its scales only after its last.
  __device__ void load_scales(ptx::SharedAddress chunk, int slot) {
    ptx::load_floats(scales_, chunk + scales_offset_ + slot * slot_scale_bytes_, f32_scales_, f16_scales_);
  }
  __device__ void load_zeros(ptx::SharedAddress chunk, int slot) {
    const uint32_t zeros = ptx::load_half_word_or(has_zeros_, chunk + zeros_offset_ + slot * strip_rows / 2, 0x8888);
    const uint32_t byte_per_tile = __byte_perm(zeros, 0, 0x4140);
    minus_zeros_[0] = negated_levels<Operand>(byte_per_tile, 0);
    minus_zeros_[1] = negated_levels<Operand>(byte_per_tile, 1);
  }

  __device__ void decode(int tile, uint32_t word, uint32_t (&levels)[4]) const {
    const auto of_tile = [tile](Pair both) { return tile == 0 ? both.x : both.y; };
    decode_levels<Operand>(word, of_tile(minus_zeros_[0]), of_tile(minus_zeros_[1]), levels);
  }

  // totals += scale * sums, for 16 x 8 results.
  __device__ void add_scaled(int tile, const float (&sums)[4], float (&totals)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) totals[i] = __fmaf_rn(scales_[tile * 2 + i / 2], sums[i], totals[i]);
  }

 private:
  using Pair = typename Operand::Pair;

  bool f32_scales_;
  bool f16_scales_;
  bool has_zeros_;
  int slot_scale_bytes_;
  int scales_offset_;
  int zeros_offset_;

  float scales_[4];
  Pair minus_zeros_[2];  // of the first and of the second row, each for both tiles
};

}  // namespace nybble::impl::cuda
