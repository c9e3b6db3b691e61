// Rounds one row of x to FP8. It takes two passes, for the largest magnitude and then for the rounding, and a thread
// keeps its first steps in registers between them. For rows of up to 16384 columns, those are all.
#pragma once

#include <algorithm>

#include "cuda/common/elements.cuh"
#include "cuda/common/gather.cuh"
#include "cuda/common/round_x.hpp"
#include "cuda/ptx/fp8.cuh"
#include "cuda/ptx/math.cuh"

namespace nybble::impl::cuda {

// A CTA takes one row, or a short row with each of its warps.
struct RowRounding {
  static constexpr int kept_steps = 2;
  static constexpr int max_threads = 512;
  static constexpr int short_rows = 4;
  template <class Element>
  static constexpr int least_ctas = sizeof(Element) == 4 ? 1 : 2;  // on an SM, so that one loads while another rounds

  RowRounding(const View& x, const Weights& w, const RoundedX& rounded)
      : x(x),
        rounded(rounded),
        vector_columns(w.column_map == nullptr && x.position() % copy_bytes == 0 &&
                               (x.rows == 1 || x.row_stride * size_of(x.dtype) % copy_bytes == 0)
                           ? w.layout.columns / step_columns * step_columns
                           : 0),
        row_threads(static_cast<int>(std::min<int64_t>(
            round_up<int64_t>(rounded.codes.columns / step_columns / kept_steps, warp_lanes), max_threads))),
        cta_rows(row_threads == warp_lanes ? short_rows : 1) {}

  Launch launch_for(int64_t rows, bool pdl, cudaStream_t stream) const {
    return {.grid = dim3(ceil_div<int64_t>(rows, cta_rows)),
            .threads = cta_rows * row_threads,
            .pdl = pdl,
            .stream = stream};
  }

  __device__ int row() const { return cta_rows == 1 ? blockIdx.x : blockIdx.x * short_rows + threadIdx.x / warp_lanes; }
  __device__ int thread() const { return cta_rows == 1 ? threadIdx.x : threadIdx.x % warp_lanes; }

  View x;
  RoundedX rounded;
  int vector_columns;  // so many lie in aligned vectors, in the stored order
  int row_threads;
  int cta_rows;
};

// It is kept in words, or the compiler would give each element a register.
template <class Element>
class StepOfX {
 public:
  // Columns past K are zeros.
  __device__ StepOfX(const RowRounding& call, const Weights& w, int row, int step) : dtype_(call.x.dtype) {
    const int column = step * step_columns;
    if (column < call.vector_columns) {
      const auto* from = reinterpret_cast<const uint4*>(call.x.row(row) + column * sizeof(Element));
#pragma unroll
      for (int i = 0; i < words / 4; ++i) {
        const uint4 vector = from[i];
        memcpy(words_ + 4 * i, &vector, sizeof vector);
      }
    } else if (column < w.layout.columns) {
#pragma unroll 1
      for (int quarter = 0; quarter < 4; ++quarter) {
        FourColumns<Element> four;
        four.load(call.x, row, inputs_of(w, column + 4 * quarter));
#pragma unroll
        for (int i = 0; i < words - words / 4; ++i) words_[i] = words_[i + words / 4];
        memcpy(words_ + words - words / 4, four.values, sizeof four.values);
      }
    }
  }

  // As the bits of a float, in whose order NaN is the largest of all.
  __device__ uint32_t largest_magnitude() const {
    uint32_t largest = 0;
#pragma unroll
    for (const uint32_t word : words_)
      largest = sizeof(Element) == 2 ? __vmaxu2(largest, word & 0x7fff'7fff) : max(largest, word & 0x7fff'ffff);
    if constexpr (sizeof(Element) == 4) return largest;
    return __float_as_uint(to_float(dtype_, static_cast<uint16_t>(max(largest & 0xffff, largest >> 16))));
  }

  __device__ uint4 rounded(float factor) const {
    const auto word = [&](int c) {
      return ptx::round_to_e4m3({at(c) * factor, at(c + 1) * factor, at(c + 8) * factor, at(c + 9) * factor});
    };
    return {word(0), word(2), word(4), word(6)};
  }

 private:
  static constexpr int words = step_columns * sizeof(Element) / 4;

  __device__ float at(int column) const {
    constexpr int in_word = 4 / sizeof(Element);
    const uint32_t bits = words_[column / in_word] >> column % in_word * 32 / in_word;
    if constexpr (sizeof(Element) == 4) {
      return __uint_as_float(bits);
    } else {
      return to_float(dtype_, static_cast<Element>(bits));
    }
  }

  DType dtype_;
  uint32_t words_[words] = {};
};

__device__ inline uint32_t largest_in_row(const RowRounding& call, uint32_t own) {
  __shared__ uint32_t of_warps[RowRounding::max_threads / warp_lanes];
  const unsigned lane = threadIdx.x % warp_lanes;
  const auto in_warp = [](uint32_t value) {
#pragma unroll
    for (int distance = 1; distance < warp_lanes; distance *= 2)
      value = max(value, __shfl_xor_sync(~0U, value, distance));
    return value;
  };
  own = in_warp(own);
  if (call.cta_rows > 1) return own;
  if (lane == 0) of_warps[threadIdx.x / warp_lanes] = own;
  __syncthreads();
  return in_warp(lane * warp_lanes < blockDim.x ? of_warps[lane] : 0);
}

// For all threads of a row. Returns its scale, which is not finite if any of its elements is not.
template <class Element>
__device__ float round_row(const RowRounding& call, const Weights& w, int source_row, int row) {
  constexpr uint32_t least_peak = (127 - 109) << 23;  // keeps the scale a normal number, also for a row of zeros
  const int steps = w.layout.chunks * chunk_steps;
  const auto step_of = [&](int turn) { return turn * call.row_threads + call.thread(); };
  const auto load = [&](int turn) { return StepOfX<Element>(call, w, source_row, step_of(turn)); };
  const StepOfX<Element> kept[RowRounding::kept_steps] = {load(0), load(1)};
  const auto for_each_step = [&](const auto& visit) {
#pragma unroll
    for (int turn = 0; turn < RowRounding::kept_steps; ++turn) {
      if (step_of(turn) < steps) visit(step_of(turn), kept[turn]);
    }
#pragma unroll 1
    for (int turn = RowRounding::kept_steps; step_of(turn) < steps; ++turn) visit(step_of(turn), load(turn));
  };

  float scale = 1;
  if constexpr (sizeof(Element) > 1) {
    uint32_t peak = least_peak;
    for_each_step([&](int, const StepOfX<Element>& step) { peak = max(peak, step.largest_magnitude()); });
    scale = __uint_as_float(largest_in_row(call, peak)) * (1 / max_e4m3);
  }
  auto* to = reinterpret_cast<uint4*>(call.rounded.codes.row(row));
  const float factor = ptx::reciprocal(scale);
  for_each_step([&](int index, const StepOfX<Element>& step) { to[index] = step.rounded(factor); });
  return scale / RoundedX::scale_unit;
}

}  // namespace nybble::impl::cuda
