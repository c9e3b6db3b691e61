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
  struct Rounded : GroupKind<OffsetCodec, Operand> {
    using Pair = typename Operand::Pair;

    __device__ static Rounded make(const Affines<2>& rows, uint32_t /*zeros*/) {
      return {{},
              Operand::round(rows.scales[0], rows.scales[1]),
              Operand::round(centre(rows, 0) / Operand::unit, centre(rows, 1) / Operand::unit)};
    }

    __device__ void dequantize(Word word, uint32_t (&weights)[4]) const {
      levels<Operand>(word, weights);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto scale = i % 2 == 0 ? scales.x : scales.y;
        const auto addend = i % 2 == 0 ? centres.x : centres.y;
        reinterpret_cast<Pair&>(weights[i]) =
            __hfma2(as_pair<Operand>(weights[i]), Pair(scale, scale), Pair(addend, addend));
      }
    }

    Pair scales;
    Pair centres;
  };
};

}  // namespace nybble::impl::cuda
