// A codec says what the codes of one family mean, for a width of code. All three kernels ask it:
//
//   level          one code as a float                                            the fallback
//   levels         a word as a tensor-core operand of exact levels                the GEMV
//   Exact<T>       keeps a group of a lane's two rows, and gives the same levels  the GEMM, for f32 x
//   Rounded<T>     the same, but gives weights that are rounded to T              the GEMM, for 16-bit x
//   Fused<T>       those weights in one instruction, without zero points          the same
//
// Where a kernel gets levels, it scales their sums afterwards. A group is made from the rows' scales and offsets
// (scales.cuh) and their zero points as they lie. The codecs are in zero_point.cuh, offset.cuh, table.cuh and
// floats.cuh.
#pragma once

#include "cuda/dequant/codes.cuh"
#include "cuda/dequant/scales.cuh"

namespace nybble::impl::cuda {

template <class OfCodec, class OperandType, bool TakesZeros = false>
struct GroupKind {
  using Codec = OfCodec;
  using Operand = OperandType;
  static constexpr bool takes_zeros = TakesZeros;
  static constexpr bool is_fused = false;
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

}  // namespace nybble::impl::cuda
