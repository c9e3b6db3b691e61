// The consumer warps of the GEMV.
//
// Weights are the 16-row operand of mma.sync and tokens the 8-wide one. Levels go in as they are, and each group's fp32
// sum is scaled afterwards, so the scales may have any type. Nothing is rounded but a table that x's type cannot hold.
#pragma once

#include "cuda/gemv/cta.cuh"
#include "cuda/gemv/dequantizer.cuh"
#include "cuda/gemv/offsets.cuh"
#include "cuda/ptx/mma.cuh"

namespace nybble::impl::cuda {

// For any other GPU, ptxas takes a few more registers for the same loop.
#if __CUDA_ARCH__ == 900
inline constexpr bool is_sm_90 = true;
#else
inline constexpr bool is_sm_90 = false;
#endif

// Every `k_warps`-th chunk of one strip, times XTiles x 8 rows of x.
template <class Dequantizer, int XTiles, bool IsQueued = false>
class GemvConsumer {
 public:
  using Sums = float[strip_tiles][XTiles][4];

  __device__ GemvConsumer(const GemvCall& call, const Dequantizer& dequantizer, int lane)
      : call_(call), dequantizer_(dequantizer), lane_(lane) {}

  __device__ void run(const CtaWork& work, const WarpWork& part, Pipeline& pipeline, Sums& totals) {
    constexpr int x_chunk_bytes = GemvGeometry::x_chunk_bytes;
    const GemvGeometry& geometry = call_.geometry;
    const int chunk_bytes = call_.w.layout.chunk_bytes;
    // The results of rows past the last are dropped. They repeat it, or in a second tile hold whatever was there.
    const int x_row = min(lane_ % operand_rows, work.x_rows - 1);
    ptx::SharedAddress x = pipeline.stage() + geometry.x_offset + x_row * geometry.x_pitch +
                           part.k_warp * x_chunk_bytes + lane_ / operand_rows * 16;
    ptx::SharedAddress weights = pipeline.stage() + part.strip * geometry.strip_pitch + part.k_warp * chunk_bytes;
    const int end = work.first_chunk + work.chunks * geometry.cta_stride;

    int in_stage = 0;  // chunks, counted from this warp's first
#pragma unroll 1
    for (int chunk = work.first_chunk + part.k_warp; chunk < end; chunk += geometry.warp_stride) {
      if (in_stage == 0) pipeline.wait_until_full();
      multiply_chunk(chunk, weights + in_stage * chunk_bytes, x + in_stage * x_chunk_bytes, totals);
      in_stage += call_.plan.k_warps;
      if (in_stage == call_.plan.stage_chunks) {
        pipeline.empty().arrive();
        const int moved = pipeline.advance();
        weights += moved;
        x += moved;
        in_stage = 0;
      }
    }
  }

 private:
  using Codec = typename Dequantizer::Codec;
  using Codes = typename Codec::Codes;
  using Operand = typename Dequantizer::Operand;
  static constexpr int sum_steps = Dequantizer::sum_steps;
  static constexpr bool has_offsets = Codec::family == Family::offset;

  // Groups are independent, and ptxas overlaps as many as it can see until it runs out of registers. A test, at this
  // interval, of whether the sum began past K limits its view.
  static constexpr int checked_steps = [] {
    // The loop over items needs a few registers too.
    if (IsQueued) return std::max(is_sm_90 && Codes::bits == 4 && sum_steps > 1 ? 4 : 2, sum_steps);
    if (has_offsets && XTiles > 1) return std::min(sum_steps, 2);
    if (Codes::bits > 4) return XTiles == 1 || sum_steps == chunk_steps ? std::max(4, sum_steps) : 2;
    if (Codec::family == Family::floats) return XTiles > 1 && sum_steps < chunk_steps ? 2 : chunk_steps;
    if (Codec::family != Family::zero_point && XTiles == 1) return 4 * sum_steps;
    if (Codec::family == Family::table || (!is_sm_90 && XTiles > 1 && sum_steps == 2)) return 2;
    return sum_steps == 1 ? 2 : XTiles > 1 && sum_steps < chunk_steps ? 4 : chunk_steps;
  }();

  __device__ void multiply_chunk(int index, ptx::SharedAddress chunk, ptx::SharedAddress x_row, Sums& totals) {
    const Layout& layout = call_.w.layout;
    typename Codes::Word words[strip_tiles][Codes::loaded_steps];
    uint32_t x[XTiles][4];  // two steps
    Sums sums;
    OffsetTerms<Codec, Operand, XTiles, sum_steps == 1 ? 2 : 1> offsets(lane_);
    dequantizer_.begin_chunk(chunk, index);

#pragma unroll
    for (int step = 0; step < chunk_steps; ++step) {
      const int earliest_sum_column = index * chunk_columns + (step + 1 - sum_steps) * step_columns;
      if (step > 0 && step % checked_steps == 0 && earliest_sum_column >= layout.columns) break;
      const bool ends_sum = (step + 1) % sum_steps == 0;
      if (step % Codes::loaded_steps == 0) {
#pragma unroll
        for (int t = 0; t < strip_tiles; ++t) Codes::load(words[t], chunk + Codes::word_offset(t, step, lane_));
      }
      if (step % sum_steps == 0) {
        dequantizer_.begin_sum(step);
        memset(sums, 0, sizeof sums);
      }
      if (step % 2 == 0) {
#pragma unroll
        for (int i = 0; i < XTiles; ++i) {
          ptx::load_matrices(x[i], x_row + i * operand_rows * call_.geometry.x_pitch + step * step_columns * 2);
        }
        if constexpr (has_offsets) offsets.add_steps(step, x);
      }
      float scales[4];
      if (ends_sum) dequantizer_.end_sum(step, scales);
#pragma unroll
      for (int t = 0; t < strip_tiles; ++t) {
        uint32_t levels[4];
        dequantizer_.dequantize(step, t, words[t][step % Codes::loaded_steps], levels);
#pragma unroll
        for (int i = 0; i < XTiles; ++i) {
          Operand::mma(sums[t][i], levels, x[i][step % 2 * 2], x[i][step % 2 * 2 + 1]);
          if (ends_sum) add_scaled(scales + 2 * t, sums[t][i], totals[t][i]);
        }
      }
    }
    if constexpr (has_offsets) offsets.add_to(totals, dequantizer_.own());
  }

  const GemvCall& call_;
  Dequantizer dequantizer_;
  int lane_;
};

}  // namespace nybble::impl::cuda
