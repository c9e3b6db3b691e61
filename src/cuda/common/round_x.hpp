// x in FP8, as the GEMM takes it: E4M3 numbers, and a scale for each row.
//
// A lane's word of weights has columns c, c + 1, c + 8 and c + 9 of a step, where FP8 tensor cores expect four
// neighbours. The order of a sum's terms is free, so each step of x is stored in the weights' order:
//
//   0 1 8 9   2 3 10 11   4 5 12 13   6 7 14 15
#pragma once

#include "cuda/driver/launch.hpp"
#include "cuda/layout/limits.hpp"

namespace nybble::impl::cuda {

struct RoundedX {
  // Scales count in this unit, so that a sum times its scale cannot overflow.
  static constexpr float scale_unit = 0x1p8F;

  RoundedX(std::byte* scratch, const Layout& layout, int64_t rows)
      : codes{scratch, DType::e4m3, rows, prepared_columns(layout), prepared_columns(layout)},
        scales(reinterpret_cast<float*>(codes.row(rows))) {}

  View codes;
  float* scales;
};

void load_round_kernels();

// An x that is E4M3 already keeps its numbers and `x_scales`, and is only put in order.
void launch_round(const View& x, const View& x_scales, const Weights& w, const RoundedX& rounded, bool pdl,
                  cudaStream_t stream);

// The other way, for the 16-bit kernels: a caller's E4M3 x times its scales, in bf16.
void launch_widen(const View& x, const View& x_scales, const View& wide, bool pdl, cudaStream_t stream);

}  // namespace nybble::impl::cuda
