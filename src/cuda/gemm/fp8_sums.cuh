// The GEMM's sums for FP8 x: promoting them, and scaling each token's.
//
// FP8 tensor cores cut every term down to the 14 leading bits of the sum so far. If all terms have one sign, that loses
// 2% of a sum of 1024, and most of a long one. So they take K in runs, and ordinary adders collect the runs' sums.
// Their totals are f16, since a thread has no registers for a second set of floats, and E4M3 has already erred 100
// times more.
#pragma once

#include "cuda/common/round_x.hpp"
#include "cuda/gemm/consumer.cuh"

namespace nybble::impl::cuda {

template <class Form, int Width>
class Fp8Sums {
 public:
  using Sums = typename Form::Sums;
  static_assert(Form::tiles == 1);

  // As GemmConsumer::run. It keeps the last stage, for scale_tokens.
  __device__ static void run(GemmConsumer<Form, Width>& consumer, int first, int end, Pipeline& pipeline, Sums& sums) {
    memset(sums, 0, sizeof sums);  // or ptxas keeps the last CTA tile's
    __half2 totals[x_tiles][2] = {};
#pragma unroll 1
    while (true) {
      const int last = min(first + run_chunks, end);
      consumer.run(first, last, pipeline, sums);
      if (last == end) break;
      pipeline.previous().empty().arrive();
      for_each_pair(sums, totals, [](float* pair, __half2& total) {
        total = __hadd2(total, F16::round(pair[0] / fp8_total_unit, pair[1] / fp8_total_unit));
      });
      first = last;
    }
    for_each_pair(sums, totals, [](float* pair, const __half2& total) {
      pair[0] = __fmaf_rn(pair[0], 1 / fp8_total_unit, __low2float(total));
      pair[1] = __fmaf_rn(pair[1], 1 / fp8_total_unit, __high2float(total));
    });
  }

  // Every stage has the scales of its M block.
  __device__ static void scale_tokens(const Pipeline& last, int first_token, unsigned lane, Sums& sums) {
    const ptx::SharedAddress scales = last.stage() + Form::half_bytes + (first_token % 4 + lane % 4 * 2) * 4;
#pragma unroll
    for (int i = 0; i < 2 * x_tiles; ++i) {
      const float scale = __uint_as_float(ptx::load_word(scales + (i / 2 * operand_rows + i % 2) * 4));
      sums[0][i / 2][i % 2] *= scale;
      sums[0][i / 2][2 + i % 2] *= scale;
    }
    ptx::fence_async_proxy();  // or TMA could overtake those loads
    last.empty().arrive();
  }

 private:
  static constexpr int run_chunks = 8;
  static constexpr int x_tiles = Width / operand_rows;

  template <class Visit>
  __device__ static void for_each_pair(Sums& sums, __half2 (&totals)[x_tiles][2], const Visit& visit) {
#pragma unroll
    for (int i = 0; i < 2 * x_tiles; ++i) visit(&sums[0][i / 2][i % 2 * 2], totals[i / 2][i % 2]);
  }
};

}  // namespace nybble::impl::cuda
