// weight = scale * table[code]
//
// A lookup waits for shared memory, so the GEMM starts it a step early. The groups take its result, and not the word.
#pragma once

#include "cuda/dequant/codec.cuh"

namespace nybble::impl::cuda {

template <int Bits>
struct TableCodec {
  using Codes = cuda::Codes<Bits>;
  using Word = typename Codes::Word;
  static constexpr Family family = Family::table;

  __device__ static float level(Word word, int index, const Table& table) {
    return table[Codes::table_code(word, index)];
  }

  __device__ static void levels(Word word, const SharedLookups& lookups, uint32_t (&operand)[4]) {
    Codes::look_up(word, lookups, operand);
  }

  template <class Operand>
  struct Exact : GroupKind<TableCodec, Operand> {
    __device__ static Exact make(const Affines<2>& rows, uint32_t /*zeros*/) {
      return {{}, {rows.scales[0], rows.scales[1]}};
    }

    __device__ void dequantize(const uint32_t (&looked_up)[4], uint32_t (&operand)[4]) const {
      memcpy(operand, looked_up, sizeof operand);
    }

    float scales[2];
  };

  template <class Operand>
  struct Rounded : GroupKind<TableCodec, Operand> {
    __device__ static Rounded make(const Affines<2>& rows, uint32_t /*zeros*/) {
      return {{}, Operand::round(rows.scales[0], rows.scales[1])};
    }

    __device__ void dequantize(const uint32_t (&looked_up)[4], uint32_t (&weights)[4]) const {
      memcpy(weights, looked_up, sizeof weights);
      scale_rows<Operand>(weights, scales);
    }

    typename Operand::Pair scales;
  };
};

}  // namespace nybble::impl::cuda
