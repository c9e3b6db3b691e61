// weight = scale * code, where a code is a small float: E4M3 in eight bits, or E2M1 in four
//
// Its sign goes to that of a 16-bit float, and its other bits to the end of the exponent and the start of the mantissa.
// That is the same number times a power of two, subnormals included, so it works on any GPU and for bf16 too.
#pragma once

#include "cuda/dequant/codec.cuh"
#include "cuda/layout/float4_words.hpp"

namespace nybble::impl::cuda {

template <int Bits>
struct FloatCodec {
  using Codes = cuda::Codes<Bits>;
  using Word = typename Codes::Word;
  static constexpr Family family = Family::floats;

  __device__ static float level(Word word, int index, const Table& table) {
    if constexpr (Bits == 4) {
      return table[Codes::code(from_float4_word(word), index)];
    } else {
      return to_float(DType::e4m3, static_cast<uint8_t>(Codes::code(word, index)));
    }
  }

  template <class Operand>
  __device__ static void levels(Word word, uint32_t (&operand)[4]) {
    multiply<Operand>(word, multipliers<Operand>(1, 1), operand);
  }

  // Those that give the levels of a word's two rows times a factor for each.
  template <class Operand>
  __device__ static typename Operand::Pair multipliers(float first, float second) {
    return Operand::round(first * magnification<Operand>, second * magnification<Operand>);
  }

  template <class Operand>
  __device__ static void multiply(Word word, typename Operand::Pair multipliers, uint32_t (&operand)[4]) {
    shift_into_place<Operand>(word, operand);
    scale_rows<Operand>(operand, multipliers);
  }

  template <class Operand>
  struct Exact : GroupKind<FloatCodec, Operand> {
    __device__ static Exact make(const Affines<2>& rows, uint32_t /*zeros*/) {
      return {{}, {rows.scales[0], rows.scales[1]}};
    }

    __device__ void dequantize(Word word, uint32_t (&operand)[4]) const { levels<Operand>(word, operand); }

    float scales[2];
  };

  template <class Operand>
  struct Rounded : GroupKind<FloatCodec, Operand> {
    // E2M1 lands at the bottom of f16's range, so its multipliers are what must stay below the top.
    static constexpr int most_scale_exponent = Bits == 4 && Operand::is_f16 ? 8 : Operand::most_scale_exponent;

    __device__ static Rounded make(const Affines<2>& rows, uint32_t /*zeros*/) {
      return {{}, multipliers<Operand>(rows.scales[0], rows.scales[1])};
    }

    __device__ void dequantize(Word word, uint32_t (&weights)[4]) const { multiply<Operand>(word, of_rows, weights); }

    typename Operand::Pair of_rows;
  };

 private:
  // The first factor makes up for the exponents' different biases.
  template <class Operand>
  static constexpr float magnification = (Operand::is_f16 ? 0x1p14F : 0x1p126F) / (Bits == 4 ? 1 : 64) / Operand::unit /
                                         level_unit_of(family, Bits);

  template <class Operand>
  __device__ static void shift_into_place(uint2 bytes, uint32_t (&operand)[4]) {
    constexpr int shift = Operand::is_f16 ? 7 : 4;
    constexpr uint32_t mask = (0x8000 | 0x7f << shift) * 0x10001U;
#pragma unroll
    for (int i = 0; i < 4; ++i) operand[i] = ptx::sign_extend_bytes(i < 2 ? bytes.x : bytes.y, i % 2) << shift & mask;
  }

  // layout/float4_words.hpp has the picture.
  template <class Operand>
  __device__ static void shift_into_place(uint32_t word, uint32_t (&operand)[4]) {
    operand[0] = word;
    operand[1] = __funnelshift_r(word, word, 3);
    operand[2] = __funnelshift_r(word, word, 6);
    operand[3] = (word & 0x001b001b) * (1 << 3 | 1 << 8 | 1 << 14);
#pragma unroll
    for (uint32_t& pair : operand) {
      pair &= 0x81c081c0;
      // An f16's exponent ends three bits higher. The sum copies the magnitude there, and leaves the sign.
      if constexpr (Operand::is_f16) pair = (pair + (pair << 3)) & 0x8e008e00;
    }
  }
};

}  // namespace nybble::impl::cuda
