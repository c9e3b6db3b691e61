// weight = scale * code + offset
//
// Tensor cores get it as scale * (code - middle) + centre. Uncentred, both terms are larger than the weight, and so are
// their errors.
#pragma once

#include "cuda/dequant/zero_point.cuh"

namespace nybble::impl::cuda {

template <int Bits>
struct OffsetCodec {
  using Codes = cuda::Codes<Bits>;
  using Word = typename Codes::Word;
  static constexpr Family family = Family::offset;

  template <class Operand>
  __device__ static void levels(Word word, uint32_t (&operand)[4]) {
    ZeroPointCodec<Bits>::template levels<Operand>(word, operand);
  }

  template <int Rows>
  __device__ static float centre(const Affines<Rows>& rows, int row) {
    return __fmaf_rn(8.0F, rows.scales[row], rows.offsets[row]);
  }

  template <class Operand>
  struct Exact : GroupKind<OffsetCodec, Operand> {
    __device__ static Exact make(const Affines<2>& rows, uint32_t /*zeros*/) {
      return {{}, {rows.scales[0], rows.scales[1]}, {centre(rows, 0), centre(rows, 1)}};
    }

    __device__ void dequantize(Word word, uint32_t (&operand)[4]) const { levels<Operand>(word, operand); }

    float scales[2];
    float centres[2];
  };

  template <class Operand>
  struct AroundMiddle : GroupKind<OffsetCodec, Operand> {
    __device__ static AroundMiddle make(const Affines<2>& rows, uint32_t /*zeros*/) {
      return {{},
              Operand::round(rows.scales[0], rows.scales[1]),
              Operand::round(centre(rows, 0) / Operand::unit, centre(rows, 1) / Operand::unit)};
    }

    __device__ void dequantize(Word word, uint32_t (&weights)[4]) const {
      levels<Operand>(word, weights);
      multiply_add_rows<Operand>(weights, scales, centres.x, centres.y, weights);
    }

    typename Operand::Pair scales;
    typename Operand::Pair centres;
  };

  // A rounded centre moves all of its group's weights the same way. So where a wide matrix has zero points, levels
  // count from those, and the centre is 0.
  template <class Operand>
  struct AroundZeroPoint : GroupKind<OffsetCodec, Operand, true> {
    __device__ static AroundZeroPoint make(const Affines<2>& rows, uint32_t zeros) {
      const auto rest = [&](int row) {
        // The byte joins the mantissa of a float whose last bit is a sixteenth.
        const float zero = __uint_as_float(__byte_perm(zeros, 0x49000000, 0x7440 + row)) - 0x1p19F;
        return __fmaf_rn(zero, rows.scales[row], rows.offsets[row]) / Operand::unit;
      };
      return {{},
              Codes::template negated_tile_zeros<Operand>(zeros),
              Operand::round(rows.scales[0], rows.scales[1]),
              Operand::round(rest(0), rest(1))};
    }

    __device__ void dequantize(Word word, uint32_t (&weights)[4]) const {
      ZeroPointCodec<Bits>::template levels<Operand>(word, minus_zeros.x, minus_zeros.y, weights);
      multiply_add_rows<Operand>(weights, scales, centres.x, centres.y, weights);
    }

    typename Operand::Pair minus_zeros;
    typename Operand::Pair scales;
    typename Operand::Pair centres;
  };

  template <class Operand>
  using Rounded = std::conditional_t<Bits == 4, AroundMiddle<Operand>, AroundZeroPoint<Operand>>;
};

}  // namespace nybble::impl::cuda
