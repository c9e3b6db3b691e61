// Reading x element by element, for when it cannot be copied as it lies. Four adjacent columns go together.
#pragma once

#include <cuda_bf16.h>

#include "core/column_map.hpp"
#include "cuda/layout/layout.hpp"

namespace nybble::impl::cuda {

__device__ inline Weights expert_of(Weights stack, int expert) {
  stack.blob = stack.blob_of(expert);
  if (stack.column_map != nullptr) stack.column_map += expert * stack.expert_pitch / sizeof(int32_t);
  return stack;
}

// `column` is a multiple of four.
__device__ inline int4 inputs_of(const Weights& w, int column) {
  const int columns = w.layout.columns;
  if (w.column_map != nullptr && column < columns) return *reinterpret_cast<const int4*>(w.column_map + column);
  const auto input = [&](int i) { return column + i < columns ? column + i : no_input; };
  return {input(0), input(1), input(2), input(3)};
}

// Element is float, uint16_t for either 16-bit type, or uint8_t for E4M3.
template <class Element>
struct FourColumns {
  __device__ void load(const View& x, int64_t token, int4 inputs) {
    const Element* row = reinterpret_cast<const Element*>(x.data) + token * x.row_stride;
    const int input[4] = {inputs.x, inputs.y, inputs.z, inputs.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (input[i] != no_input) values[i] = row[input[i]];
    }
  }

  // Where the four are neighbours, and aligned.
  __device__ void load_vector(const View& x, int64_t token, int column) {
    using Vector = std::conditional_t<sizeof(Element) == 2, uint2, uint4>;
    const Vector vector =
        *reinterpret_cast<const Vector*>(reinterpret_cast<const Element*>(x.data) + token * x.row_stride + column);
    memcpy(values, &vector, sizeof vector);
  }

  // Calls store(row, eight bytes) with the 16-bit rows of this token. An f32 token becomes two bf16 rows, its leading
  // bits and the rest, which together are within 2^-16 of it. Truncating the first keeps the largest floats finite.
  template <class Store>
  __device__ void store_as_rows(int token, const Store& store) const {
    const auto pack = [](const uint16_t(&bits)[4]) {
      return uint2{bits[0] | uint32_t{bits[1]} << 16, bits[2] | uint32_t{bits[3]} << 16};
    };
    if constexpr (sizeof(Element) == 2) {
      store(token, pack(values));
    } else {
      uint16_t leading[4];
      uint16_t rest[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        leading[i] = __float_as_uint(values[i]) >> 16;
        rest[i] = __bfloat16_as_ushort(__float2bfloat16(values[i] - __uint_as_float(uint32_t{leading[i]} << 16)));
      }
      store(2 * token, pack(leading));
      store(2 * token + 1, pack(rest));
    }
  }

  Element values[4] = {};
};

}  // namespace nybble::impl::cuda
