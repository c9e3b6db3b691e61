// weight = scale * code, where a code is an E4M3 number
//
// Its sign goes to that of a 16-bit float, and its other bits to the end of the exponent and the start of the mantissa.
// That is the same number times a power of two, subnormals included, so it works on any GPU and for bf16 too.
#pragma once

#include "cuda/dequant/codec.cuh"

namespace nybble::impl::cuda {

struct Float8Codec {
  using Codes = cuda::Codes<8>;
  using Word = Codes::Word;
  static constexpr Family family = Family::float8;

  __device__ static float level(Word word, int index) {
    return __half2float(__ushort_as_half(e4m3_as_small_f16(Codes::code(word, index)))) * e4m3_per_f16;
  }

  template <class Operand>
  __device__ static void levels(Word word, uint32_t (&operand)[4]) {
    shift_into_place<Operand>(word, operand);
    scale_rows<Operand>(operand, Operand::round(magnification<Operand>, magnification<Operand>));
  }

  template <class Operand>
  struct Exact : GroupKind<Float8Codec, Operand> {
    __device__ static Exact make(const Affines<2>& rows, uint32_t /*zeros*/) {
      return {{}, {rows.scales[0], rows.scales[1]}};
    }

    __device__ void dequantize(Word word, uint32_t (&operand)[4]) const { levels<Operand>(word, operand); }

    float scales[2];
  };

  template <class Operand>
  struct Rounded : GroupKind<Float8Codec, Operand> {
    __device__ static Rounded make(const Affines<2>& rows, uint32_t /*zeros*/) {
      return {{}, Operand::round(rows.scales[0] * magnification<Operand>, rows.scales[1] * magnification<Operand>)};
    }

    __device__ void dequantize(Word word, uint32_t (&weights)[4]) const {
      shift_into_place<Operand>(word, weights);
      scale_rows<Operand>(weights, multipliers);
    }

    typename Operand::Pair multipliers;
  };

 private:
  // The first factor makes up for the exponents' different biases.
  template <class Operand>
  static constexpr float magnification = (Operand::is_f16 ? 0x1p8F : 0x1p120F) /
                                         level_unit_of(family, 8) / Operand::unit;

  template <class Operand>
  __device__ static void shift_into_place(Word word, uint32_t (&operand)[4]) {
    constexpr int shift = Operand::is_f16 ? 7 : 4;
    constexpr uint32_t mask = (0x8000 | 0x7f << shift) * 0x10001U;
#pragma unroll
    for (int i = 0; i < 4; ++i) operand[i] = ptx::sign_extend_bytes(i < 2 ? word.x : word.y, i % 2) << shift & mask;
  }
};

}  // namespace nybble::impl::cuda
