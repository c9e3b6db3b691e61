// What offsets add to a chunk's results in the decode kernel: each times its group's sum of x.
//
// That is a small product of its own, over groups. Both of its operands arise in just the lanes where the tensor cores
// want them, so it takes no shuffle:
//
//   sums of x   x as the 16-row operand, times ones in the column of the group: lane i of quad t gets token t, steps 2i
//   and 2i + 1 offsets     lane i of a quad has read those of the same steps, for the quad's rows
#pragma once

#include "cuda/affine_reader.cuh"

namespace nybble::impl::cuda {

template <class Operand, int XTiles, int SumSteps>
class OffsetTerms {
 public:
  __device__ explicit OffsetTerms(int lane) : quad_(lane / 4) {}

  // `x` holds the 8-wide operands of two steps.
  __device__ void add_step(int step, const uint32_t (&x)[XTiles][4]) {
    const int at = step % 2 * 2;
    const uint32_t ones = quad_ == step / SumSteps * SumSteps ? Operand::ones : 0;
    Operand::mma(x_sums_, {x[0][at], x[XTiles - 1][at], x[0][at + 1], x[XTiles - 1][at + 1]}, ones, ones);
  }

  // The instruction keeps 11 bits of each number, so each goes in as those and the rest.
  __device__ void add_to(float (&totals)[strip_tiles][XTiles][4], const Affines<4> (&groups)[2 / SumSteps]) const {
#pragma unroll
    for (int t = 0; t < strip_tiles; ++t) {
#pragma unroll
      for (int i = 0; i < XTiles; ++i) {
        float terms[4] = {};
#pragma unroll
        for (int g = 0; g < 2 / SumSteps; ++g) {
          const float* offsets = groups[g].offsets + 2 * t;
          const float parts[4] = {offsets[0], offsets[1], rest(offsets[0]), rest(offsets[1])};
          const float sum = x_sums_[2 * i + g];
          ptx::mma_tf32(terms, parts, rest(sum), rest(sum));
          ptx::mma_tf32(terms, parts, sum, sum);
        }
#pragma unroll
        for (int j = 0; j < 4; ++j) totals[t][i][j] += terms[j];
      }
    }
  }

 private:
  __device__ static float rest(float value) { return value - __uint_as_float(__float_as_uint(value) & 0xffffe000); }

  int quad_;
  float x_sums_[4] = {};
};

}  // namespace nybble::impl::cuda
