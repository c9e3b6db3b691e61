// What the GEMM keeps of one group of a lane's two rows, and how it dequantizes a word with that. Each kind is made
// from the rows' scales and offsets, and a byte of zero points. A new family of weights adds its own here.
//
// For 16-bit x a word becomes weights, rounded to x's type. For f32 x those would be too coarse, so it becomes exact
// levels, and the scales are left to multiply the sums.
#pragma once

#include "cuda/dequant/affine_reader.cuh"
#include "cuda/dequant/integer_levels.cuh"

namespace nybble::impl::cuda {

template <class OperandType, Family OfFamily, bool TakesZeros = false>
struct GroupKind {
  using Operand = OperandType;
  static constexpr Family family = OfFamily;
  static constexpr bool takes_zeros = TakesZeros;
  static constexpr int most_scale_exponent = Operand::most_scale_exponent;
};

template <class Operand>
__device__ void scale_rows(uint32_t (&operand)[4], typename Operand::Pair scales) {
  using Pair = typename Operand::Pair;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const auto scale = i % 2 == 0 ? scales.x : scales.y;
    reinterpret_cast<Pair&>(operand[i]) = __hmul2(as_pair<Operand>(operand[i]), Pair(scale, scale));
  }
}

// Integer zero points.

template <class Operand>
struct ExactLevels : GroupKind<Operand, Family::zero_point, true> {
  __device__ static ExactLevels make(const Affines<2>& rows, uint32_t zeros) {
    return {{}, negated_levels<Operand>(zeros * 0x1001, 0), {rows.scales[0], rows.scales[1]}};
  }

  __device__ void dequantize(uint32_t word, uint32_t (&levels)[4]) const {
    dequantize_levels<Operand>(word, minus_zeros.x, minus_zeros.y, levels);
  }

  typename Operand::Pair minus_zeros;
  float scales[2];
};

template <class Operand>
struct ScaledLevels : GroupKind<Operand, Family::zero_point, true> {
  __device__ static ScaledLevels make(const Affines<2>& rows, uint32_t zeros) {
    return {{}, negated_levels<Operand>(zeros * 0x1001, 0), Operand::round(rows.scales[0], rows.scales[1])};
  }

  __device__ void dequantize(uint32_t word, uint32_t (&weights)[4]) const {
    dequantize_levels<Operand>(word, minus_zeros.x, minus_zeros.y, weights);
    scale_rows<Operand>(weights, scales);
  }

  typename Operand::Pair minus_zeros;
  typename Operand::Pair scales;
};

// The same weights for half the 16-bit arithmetic, whose time adds to the tensor cores'. Where the zero point is 8, its
// product with the scale is exact, so the scale can join the magnifier. In f16 that product leaves room only for
// scales below 2, and weights stay normal only from 1/32: the matrix must have close scales.
template <class Operand>
struct ScaledCodes : GroupKind<Operand, Family::zero_point> {
  static constexpr int most_scale_exponent = Operand::is_f16 ? 0 : Operand::most_scale_exponent;

  __device__ static ScaledCodes make(const Affines<2>& rows, uint32_t /*zeros*/) {
    const typename Operand::Pair multipliers =
        Operand::round(rows.scales[0] * Operand::magnification, rows.scales[1] * (Operand::magnification / 16));
    constexpr uint32_t minus_eights = 0x8080'8008;  // in the high nibble and in the low one
    return {{}, multipliers, __hmul2(multipliers, as_pair<Operand>(minus_eights))};
  }

  __device__ void dequantize(uint32_t word, uint32_t (&weights)[4]) const {
    fuse_nibbles<Operand>(word, multipliers, addends.x, addends.y, weights);
  }

  typename Operand::Pair multipliers;
  typename Operand::Pair addends;
};

// Offsets.

template <class Operand>
struct ExactOffsets : GroupKind<Operand, Family::offset> {
  __device__ static ExactOffsets make(const Affines<2>& rows, uint32_t /*zeros*/) {
    return {{}, {rows.scales[0], rows.scales[1]}, {rows.centre(0), rows.centre(1)}};
  }

  __device__ void dequantize(uint32_t word, uint32_t (&levels)[4]) const {
    dequantize_centred_levels<Operand>(word, levels);
  }

  float scales[2];
  float centres[2];
};

template <class Operand>
struct ScaledOffsets : GroupKind<Operand, Family::offset> {
  using Pair = typename Operand::Pair;

  __device__ static ScaledOffsets make(const Affines<2>& rows, uint32_t /*zeros*/) {
    return {{},
            Operand::round(rows.scales[0], rows.scales[1]),
            Operand::round(rows.centre(0) / Operand::unit, rows.centre(1) / Operand::unit)};
  }

  __device__ void dequantize(uint32_t word, uint32_t (&weights)[4]) const {
    dequantize_centred_levels<Operand>(word, weights);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto scale = i % 2 == 0 ? scales.x : scales.y;
      const auto centre = i % 2 == 0 ? centres.x : centres.y;
      reinterpret_cast<Pair&>(weights[i]) =
          __hfma2(as_pair<Operand>(weights[i]), Pair(scale, scale), Pair(centre, centre));
    }
  }

  Pair scales;
  Pair centres;
};

// Tables, whose words have been looked up.

template <class Operand>
struct ExactTable : GroupKind<Operand, Family::table> {
  __device__ static ExactTable make(const Affines<2>& rows, uint32_t /*zeros*/) {
    return {{}, {rows.scales[0], rows.scales[1]}};
  }

  __device__ void dequantize(const uint32_t (&looked_up)[4], uint32_t (&levels)[4]) const {
    memcpy(levels, looked_up, sizeof levels);
  }

  float scales[2];
};

template <class Operand>
struct ScaledTable : GroupKind<Operand, Family::table> {
  __device__ static ScaledTable make(const Affines<2>& rows, uint32_t /*zeros*/) {
    return {{}, Operand::round(rows.scales[0], rows.scales[1])};
  }

  __device__ void dequantize(const uint32_t (&levels)[4], uint32_t (&weights)[4]) const {
    memcpy(weights, levels, sizeof weights);
    scale_rows<Operand>(weights, scales);
  }

  typename Operand::Pair scales;
};

}  // namespace nybble::impl::cuda
