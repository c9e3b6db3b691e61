// RMSNorm, with a CTA for each row.
//
// It lets the next kernel start before it waits for the previous one. So the product after it fills its pipeline while
// the product before it drains, as if nothing stood between them. That product still waits for this kernel's end before
// it touches x or y, and this one ends only after all earlier ones.
#include "core/arithmetic.hpp"
#include "cuda/common/elements.cuh"
#include "cuda/driver/launch.hpp"
#include "cuda/layout/limits.hpp"
#include "cuda/norm/launch.hpp"
#include "cuda/ptx/pdl.cuh"
#include "cuda/ptx/prefetch.cuh"

namespace nybble::impl::cuda {
namespace {

constexpr int max_threads = 512;
constexpr int run_columns = 8;
constexpr int kept_runs = 2;  // in a thread's registers between the two passes; any further ones are loaded again

// Some neighbouring columns, of which those past the row are zeros. With Vectors, every view has 16 bits and whole,
// aligned runs.
template <bool Vectors>
struct Run {
  Run() = default;

  __device__ Run(const View& view, int row, int column) {
    if constexpr (Vectors) {
      uint4 vector{};
      if (column < view.columns) vector = *reinterpret_cast<const uint4*>(view.row(row) + column * sizeof(uint16_t));
      const uint32_t words[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
      for (int i = 0; i < run_columns; ++i)
        values[i] = to_float(view.dtype, static_cast<uint16_t>(words[i / 2] >> i % 2 * 16));
    } else {
#pragma unroll
      for (int i = 0; i < run_columns; ++i)
        values[i] = column + i < view.columns ? load_element(view, row, column + i) : 0;
    }
  }

  __device__ void store(const View& view, int row, int column) const {
    if constexpr (Vectors) {
      const auto word = [&](int i) { return to_word(view.dtype, {values[i], values[i + 1]}); };
      if (column < view.columns)
        *reinterpret_cast<uint4*>(view.row(row) + column * sizeof(uint16_t)) = {word(0), word(2), word(4), word(6)};
    } else {
#pragma unroll
      for (int i = 0; i < run_columns; ++i) {
        if (column + i < view.columns) store_element(view, row, column + i, values[i]);
      }
    }
  }

  float values[run_columns];
};

__device__ float sum_in_cta(float own) {
  __shared__ float of_warps[max_threads / warp_lanes];
#pragma unroll
  for (int distance = 1; distance < warp_lanes; distance *= 2) own += __shfl_xor_sync(~0U, own, distance);
  if (threadIdx.x % warp_lanes == 0) of_warps[threadIdx.x / warp_lanes] = own;
  __syncthreads();
  float sum = 0;
  for (unsigned warp = 0; warp < blockDim.x / warp_lanes; ++warp) sum += of_warps[warp];
  return sum;
}

template <bool Vectors>
__global__ void __launch_bounds__(max_threads) norm_kernel(const __grid_constant__ Norm norm) {
  ptx::pdl_trigger();
  const int row = blockIdx.x;
  const auto column_of = [](int turn) { return static_cast<int>((turn * blockDim.x + threadIdx.x) * run_columns); };
  const bool adds = norm.residual.data != nullptr;
  if (column_of(0) * kept_runs < norm.x.columns)  // an earlier kernel may yet write it, but that passes through L2
    ptx::prefetch_to_l2(norm.weight.data + int64_t{column_of(0)} * kept_runs * size_of(norm.weight.dtype));
  ptx::pdl_wait();

  // Every load of the kept runs comes before any store, so that they all wait together.
  Run<Vectors> inputs[kept_runs];
  Run<Vectors> residuals[kept_runs] = {};
  Run<Vectors> weights[kept_runs];
#pragma unroll
  for (int turn = 0; turn < kept_runs; ++turn) {
    inputs[turn] = {norm.x, row, column_of(turn)};
    weights[turn] = {norm.weight, 0, column_of(turn)};
    residuals[turn] = {norm.residual, row, column_of(turn)};
  }

  float squares = 0;
  const auto measure = [&](int turn, Run<Vectors>& input, const Run<Vectors>& residual) {
#pragma unroll
    for (int i = 0; i < run_columns; ++i) {
      if (adds) input.values[i] = rounded(norm.sum.dtype, input.values[i] + residual.values[i]);
      squares = __fmaf_rn(input.values[i], input.values[i], squares);
    }
    input.store(norm.sum, row, column_of(turn));
  };
#pragma unroll
  for (int turn = 0; turn < kept_runs; ++turn) measure(turn, inputs[turn], residuals[turn]);
#pragma unroll 1
  for (int turn = kept_runs; column_of(turn) < norm.x.columns; ++turn) {
    Run<Vectors> input(norm.x, row, column_of(turn));
    measure(turn, input, {norm.residual, row, column_of(turn)});
  }

  const float factor = rsqrtf(sum_in_cta(squares) / static_cast<float>(norm.x.columns) + norm.epsilon);
  const auto finish = [&](int turn, Run<Vectors> input, const Run<Vectors>& weight) {
#pragma unroll
    for (int i = 0; i < run_columns; ++i)
      input.values[i] = input.values[i] * factor * (norm.weight_offset + weight.values[i]);
    input.store(norm.y, row, column_of(turn));
  };
#pragma unroll
  for (int turn = 0; turn < kept_runs; ++turn) finish(turn, inputs[turn], weights[turn]);
#pragma unroll 1
  for (int turn = kept_runs; column_of(turn) < norm.x.columns; ++turn)
    finish(turn, {adds ? norm.sum : norm.x, row, column_of(turn)}, {norm.weight, 0, column_of(turn)});
}

bool has_vectors(const View& view) {
  return view.empty() || (view.dtype != DType::f32 && view.position() % sizeof(uint4) == 0 &&
                          view.columns % run_columns == 0 && (view.rows == 1 || view.row_stride % run_columns == 0));
}

}  // namespace

void load_norm_kernels() {
  keep_shared_memory_large(norm_kernel<true>);
  keep_shared_memory_large(norm_kernel<false>);
}

void launch_norm(const Norm& norm, bool pdl, cudaStream_t stream) {
  const int warps = ceil_div(static_cast<int>(norm.x.columns), warp_lanes * kept_runs * run_columns);
  const bool vectors =
      std::ranges::all_of(std::array{norm.x, norm.weight, norm.y, norm.residual, norm.sum}, has_vectors);
  launch(
      vectors ? norm_kernel<true> : norm_kernel<false>,
      {.grid = dim3(norm.x.rows), .threads = std::min(warps * warp_lanes, max_threads), .pdl = pdl, .stream = stream},
      norm);
}

}  // namespace nybble::impl::cuda
