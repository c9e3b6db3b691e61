// What the GEMM kernel keeps of one group of a lane's two rows, and how it decodes a word with that. Each kind is made
// from the two scales and a byte of zero points. A new family of weights adds one here.
#pragma once

#include <concepts>

#include "cuda/integer_decoder.cuh"

namespace nybble::impl::cuda {

// For f32 x, where weights rounded to 16 bits would be too coarse. The scales are left to multiply the sums.
template <class OperandType>
struct ExactLevels {
  using Operand = OperandType;
  static constexpr bool takes_zeros = true;

  __device__ static ExactLevels make(float2 scales, uint32_t zeros) {
    return {negated_levels<Operand>(zeros * 0x1001, 0), scales.x, scales.y};
  }

  __device__ void decode(uint32_t word, uint32_t (&levels)[4]) const {
    decode_levels<Operand>(word, minus_zeros.x, minus_zeros.y, levels);
  }

  typename Operand::Pair minus_zeros;
  float first_scale;
  float second_scale;
};

// Exact levels, times the scales: the weights rounded to x's type.
template <class OperandType>
struct ScaledLevels {
  using Operand = OperandType;
  using Pair = typename Operand::Pair;
  static constexpr bool takes_zeros = true;

  __device__ static ScaledLevels make(float2 scales, uint32_t zeros) {
    return {negated_levels<Operand>(zeros * 0x1001, 0), Operand::round(scales.x, scales.y)};
  }

  __device__ void decode(uint32_t word, uint32_t (&weights)[4]) const {
    decode_levels<Operand>(word, minus_zeros.x, minus_zeros.y, weights);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto scale = i % 2 == 0 ? scales.x : scales.y;
      reinterpret_cast<Pair&>(weights[i]) = __hmul2(as_pair<Operand>(weights[i]), Pair(scale, scale));
    }
  }

  Pair minus_zeros;
  Pair scales;
};

// The same weights for half the 16-bit arithmetic, whose time adds to the tensor cores'. Where the zero point is 8, its
// product with the scale is exact, so the scale can join the magnifier. Only bf16 has the range for that.
template <std::same_as<BF16> OperandType>
struct ScaledCodes {
  using Operand = OperandType;
  using Pair = typename Operand::Pair;
  static constexpr bool takes_zeros = false;

  __device__ static ScaledCodes make(float2 scales, uint32_t /*zeros*/) {
    const Pair multipliers = Operand::round(scales.x * __uint_as_float(Operand::magnifier << 16),
                                            scales.y * __uint_as_float(Operand::high_magnifier << 16));
    constexpr uint32_t minus_eights = 0x8080'8008;  // in the high nibble and in the low one
    return {multipliers, __hmul2(multipliers, as_pair<Operand>(minus_eights))};
  }

  __device__ void decode(uint32_t word, uint32_t (&weights)[4]) const {
    fuse_nibbles<Operand>(word, multipliers, addends.x, addends.y, weights);
  }

  Pair multipliers;
  Pair addends;
};

}  // namespace nybble::impl::cuda
