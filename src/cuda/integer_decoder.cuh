// Turns packed words of the integer-zero-point family into tensor-core operands, with no conversion instruction.
//
// The bit patterns 0 to 255 are evenly spaced numbers in both f16 and bf16, so a masked nibble is already a tiny
// multiple of its code. One fused multiply-add brings two of them to size and subtracts the zero point, exactly.
// The scale is left for the caller to apply to sums.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

#include "core/operation.hpp"
#include "cuda/layout.hpp"
#include "cuda/ptx.cuh"

namespace nybble::impl::cuda {

// The operand types. A level of 1 is decoded as 1 / unit, which is `magnifier` times the type's smallest number.
struct F16 {
  using Pair = __half2;
  static constexpr float unit = 0x1p9F;
  static constexpr uint32_t magnifier = 0x7800;       // 2^15
  static constexpr uint32_t high_magnifier = 0x6800;  // a sixteenth of it, for the high nibble of a byte

  __device__ static void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    ptx::mma_f16(sums, a, b0, b1);
  }
};

struct BF16 {
  using Pair = __nv_bfloat162;
  static constexpr float unit = sum_unit;
  static_assert(unit == 0x1p11F);
  static constexpr uint32_t magnifier = 0x7c80;  // 2^122
  static constexpr uint32_t high_magnifier = 0x7a80;

  __device__ static void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    ptx::mma_bf16(sums, a, b0, b1);
  }
};

// One group at a time of a lane's four rows: two in each tile of a strip.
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
    constexpr uint32_t minus = 0x80008000;
    const uint32_t byte_per_tile = __byte_perm(zeros, 0, 0x4140);
    minus_zeros_[0] = __hmul2(as_pair(byte_per_tile & 0x000f000f), as_pair(Operand::magnifier * 0x10001 | minus));
    minus_zeros_[1] = __hmul2(as_pair(byte_per_tile & 0x00f000f0), as_pair(Operand::high_magnifier * 0x10001 | minus));
  }

  __device__ void decode(int tile, uint32_t word, uint32_t (&levels)[4]) const {
    const uint32_t odd_bytes = word >> 8;
    const uint32_t nibbles[4] = {word & 0x000f000f, word & 0x00f000f0, odd_bytes & 0x000f000f, odd_bytes & 0x00f000f0};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto minus_zero = tile == 0 ? minus_zeros_[i % 2].x : minus_zeros_[i % 2].y;
      // The instruction repeats either half of an operand for free.
      reinterpret_cast<Pair&>(levels[i]) =
          __hfma2(as_pair(nibbles[i]), magnifiers(i % 2), Pair(minus_zero, minus_zero));
    }
  }

  // totals += scale * sums, for 16 x 8 results.
  __device__ void add_scaled(int tile, const float (&sums)[4], float (&totals)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) totals[i] = __fmaf_rn(scales_[tile * 2 + i / 2], sums[i], totals[i]);
  }

 private:
  using Pair = typename Operand::Pair;

  __device__ static Pair as_pair(uint32_t bits) { return reinterpret_cast<const Pair&>(bits); }
  __device__ static Pair magnifiers(int nibble) {
    return as_pair((nibble == 0 ? Operand::magnifier : Operand::high_magnifier) * 0x10001);
  }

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
