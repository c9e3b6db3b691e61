// A thread finishes one ResultQuad.
#include "cuda/common/add_slices.hpp"
#include "cuda/common/epilogue.cuh"
#include "cuda/driver/launch.hpp"

namespace nybble::impl::cuda {
namespace {

constexpr int cta_threads = 128;

__global__ void __launch_bounds__(cta_threads)
    add_slices_kernel(SliceSums slices, int split_k, int tokens, int outputs, bool f32_x, Epilogue epilogue) {
  const unsigned index = blockIdx.x * cta_threads + threadIdx.x;
  const int row_pair = index / slices.output_pairs;
  const int pair = index % slices.output_pairs;
  if (row_pair >= slices.row_pairs) return;
  const float2 units = slices.units[pair];
  float4 parts[max_split_k];
#pragma unroll
  for (int slice = 0; slice < max_split_k; ++slice) {
    parts[slice] = slice < split_k ? *slices.quad(slice, row_pair, pair) : float4{};
  }
  float sums[4] = {};
#pragma unroll
  for (const float4& part : parts) {
    sums[0] += part.x;
    sums[1] += part.y;
    sums[2] += part.z;
    sums[3] += part.w;
  }
  if (f32_x) {
    sums[0] += sums[1];
    sums[2] += sums[3];
  }
  const int token = f32_x ? row_pair : 2 * row_pair;
  ResultQuad(epilogue, 0, token, 2 * pair, !f32_x && token + 1 < tokens, 2 * pair + 1 < outputs).finish(sums, units);
}

}  // namespace

void load_add_slices_kernel() { keep_shared_memory_large(add_slices_kernel); }

void launch_add_slices(const SliceSums& slices, int split_k, const View& x, const Layout& layout,
                       const Epilogue& epilogue, cudaStream_t stream) {
  const dim3 grid(ceil_div(slices.row_pairs * slices.output_pairs, cta_threads));
  launch(add_slices_kernel, {.grid = grid, .threads = cta_threads, .stream = stream}, slices, split_k,
         static_cast<int>(x.rows), layout.rows, x.dtype == DType::f32, epilogue);
}

}  // namespace nybble::impl::cuda
