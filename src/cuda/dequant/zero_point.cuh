// weight = scale * (code - zero)
#pragma once

#include "cuda/dequant/codec.cuh"

namespace nybble::impl::cuda {

template <int Bits>
struct ZeroPointCodec {
  using Codes = cuda::Codes<Bits>;
  using Word = typename Codes::Word;
  static constexpr Family family = Family::zero_point;
  static constexpr bool has_zeros = Bits == 4;  // wide codes with zero points go to the codec for offsets

  __device__ static float level(Word word, int index, int zero) {
    return static_cast<float>(Codes::code(word, index) - zero);
  }

  // With the negated zero points of the word's two rows.
  template <class Operand, class Half>
  __device__ static void levels(Word word, Half first, Half second, uint32_t (&operand)[4]) {
    Codes::template multiply_add<Operand>(word, Codes::template magnifiers<Operand>(), first, second, operand);
  }

  // With the middle code for both.
  template <class Operand>
  __device__ static void levels(Word word, uint32_t (&operand)[4]) {
    const auto minus_middle = Codes::template minus_middle<Operand>();
    levels<Operand>(word, minus_middle.x, minus_middle.y, operand);
  }

  template <class Operand>
  struct Exact : GroupKind<ZeroPointCodec, Operand, has_zeros> {
    __device__ static Exact make(const Affines<2>& rows, uint32_t zeros) {
      return {{}, Codes::template negated_tile_zeros<Operand>(zeros), {rows.scales[0], rows.scales[1]}};
    }

    __device__ void dequantize(Word word, uint32_t (&operand)[4]) const {
      levels<Operand>(word, minus_zeros.x, minus_zeros.y, operand);
    }

    typename Operand::Pair minus_zeros;
    float scales[2];
  };

  template <class Operand>
  struct Rounded : GroupKind<ZeroPointCodec, Operand, has_zeros> {
    __device__ static Rounded make(const Affines<2>& rows, uint32_t zeros) {
      return {{}, Codes::template negated_tile_zeros<Operand>(zeros), Operand::round(rows.scales[0], rows.scales[1])};
    }

    __device__ void dequantize(Word word, uint32_t (&weights)[4]) const {
      levels<Operand>(word, minus_zeros.x, minus_zeros.y, weights);
      scale_rows<Operand>(weights, scales);
    }

    typename Operand::Pair minus_zeros;
    typename Operand::Pair scales;
  };

  // The same weights for half the 16-bit arithmetic, whose time adds to the tensor cores'. Without zero points, the
  // middle level times the scale is exact, so the scale can join the magnifier. In f16 that product leaves room only
  // for scales below 2, and weights stay normal only from 1/32: the matrix must have close scales.
  template <class Operand>
  struct Fused : GroupKind<ZeroPointCodec, Operand> {
    static constexpr bool is_fused = true;
    static constexpr int most_scale_exponent = Operand::is_f16 ? 0 : Operand::most_scale_exponent;

    __device__ static Fused make(const Affines<2>& rows, uint32_t /*zeros*/) {
      const typename Operand::Pair multipliers = Codes::template magnified<Operand>(rows.scales);
      return {{}, multipliers, __hmul2(multipliers, Codes::template minus_middle_bits<Operand>())};
    }

    __device__ void dequantize(Word word, uint32_t (&weights)[4]) const {
      Codes::template multiply_add<Operand>(word, multipliers, addends.x, addends.y, weights);
    }

    typename Operand::Pair multipliers;
    typename Operand::Pair addends;
  };
};

}  // namespace nybble::impl::cuda
