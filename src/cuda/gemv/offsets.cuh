// What offsets add to a chunk's results in the GEMV: each times its group's sum of x.
//
// That is a small product of its own, over groups. Both of its operands arise in just the lanes where the tensor cores
// want them, so it takes no shuffle. Lane i of a quad holds what belongs to steps 2i and 2i + 1:
//
//   sums of x   for the quad's token, from x as the 16-row operand times ones in those two columns
//   offsets     for the quad's rows, as AffineReader leaves them
#pragma once

#include "cuda/dequant/scales.cuh"

namespace nybble::impl::cuda {

// Groups is how many of them the two steps may lie in.
template <class Codec, class Operand, int XTiles, int Groups>
class OffsetTerms {
 public:
  __device__ explicit OffsetTerms(int lane) : quad_(lane / 4) {}

  // `x` holds the 8-wide operands of this step and the next. Taken together as a 16-row one, their first eight columns
  // are its upper rows and their last eight its lower ones.
  __device__ void add_steps(int step, const uint32_t (&x)[XTiles][4]) {
    const auto ones_in = [this](int column) { return quad_ == column ? Operand::ones : 0; };
#pragma unroll
    for (int i = 0; i < XTiles; ++i) Operand::mma(x_sums_[i], x[i], ones_in(step), ones_in(step + Groups - 1));
  }

  // Each number goes in as two bf16 parts. Three of their four products leave an error of 2^-17, and that only of the
  // weights' distance from the middle of their levels.
  __device__ void add_to(float (&totals)[strip_tiles][XTiles][4], const Affines<4> (&groups)[Groups]) const {
#pragma unroll
    for (int g = 0; g < Groups; ++g) {
      uint32_t offsets[strip_tiles][4];
#pragma unroll
      for (int row = 0; row < 4; ++row) {
        const float centre = Codec::centre(groups[g], row);
        const uint32_t leading = pair(0, centre);
        offsets[row / 2][row % 2] = pair(centre - __uint_as_float(leading), centre);
        offsets[row / 2][row % 2 + 2] = leading;
      }
#pragma unroll
      for (int i = 0; i < XTiles; ++i) {
        const float sum = x_sums_[i][g] + x_sums_[i][g + 2];
        const uint32_t leading = pair(sum, sum);
        const uint32_t rest = pair(0, sum - __uint_as_float(leading << 16));
#pragma unroll
        for (int t = 0; t < strip_tiles; ++t) {
          float terms[4] = {};
          BF16::mma(terms, offsets[t], leading, rest);
#pragma unroll
          for (int j = 0; j < 4; ++j) totals[t][i][j] += terms[j];
        }
      }
    }
  }

 private:
  __device__ static uint32_t pair(float low, float high) {
    const BF16::Pair both = BF16::round(low, high);
    return reinterpret_cast<const uint32_t&>(both);
  }

  int quad_;
  float x_sums_[XTiles][4] = {};
};

}  // namespace nybble::impl::cuda
