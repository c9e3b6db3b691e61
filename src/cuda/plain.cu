// Kernels without tensor cores or asynchronous copies: the product on Turing, and dequantizing on every GPU.
#include <algorithm>

#include "core/column_map.hpp"
#include "cuda/elements.cuh"
#include "cuda/kernels.hpp"

namespace nybble::impl::cuda {
namespace {

constexpr int block_warps = 8;
constexpr int block_threads = block_warps * warp_lanes;

// Calls visit(input, weights of rows quad and quad + 8) for the four columns that this lane holds in one step.
template <class Visit>
__device__ void for_each_weight(const Weights& w, int tile, int chunk, int step, int lane, const Visit& visit) {
  const Layout& layout = w.layout;
  const std::byte* bytes = w.blob + layout.chunk_offset(tile / strip_tiles, chunk);
  const uint32_t word = reinterpret_cast<const uint32_t*>(bytes)[Layout::word_index(tile % strip_tiles, step, lane)];
  const int slot = layout.slot_of(chunk, step);
  float scales[2];
  int zeros[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int at = Layout::group_index(slot, tile % strip_tiles * tile_rows + Layout::nibble_row(lane, half));
    scales[half] = load_element(layout.scale_type, bytes + chunk_code_bytes, at);
    zeros[half] = layout.has_zeros ? get_nibble(reinterpret_cast<const uint8_t*>(bytes + layout.zeros_offset), at) : 8;
  }
#pragma unroll
  for (int nibble = 0; nibble < 8; nibble += 2) {
    const int column = chunk * chunk_columns + step * step_columns + Layout::nibble_column(lane, nibble);
    if (column >= layout.columns) continue;
    const int input = w.column_map != nullptr ? w.column_map[column] : column;
    if (input == no_input) continue;
    const auto weight = [&](int half) {
      return scales[half] * static_cast<float>(static_cast<int>(word >> 4 * (nibble + half) & 15) - zeros[half]);
    };
    visit(input, float2{weight(0), weight(1)});
  }
}

// A block multiplies one tile by eight tokens. Its warps take the chunks in turn.
__global__ void __launch_bounds__(block_threads) plain_kernel(View x, Weights w, Epilogue epilogue) {
  __shared__ float warp_sums[block_warps][plain_pass_tokens][tile_rows];
  const int lane = threadIdx.x % warp_lanes;
  const int warp = threadIdx.x / warp_lanes;
  const int tile = blockIdx.x;
  const int first_token = blockIdx.y * plain_pass_tokens;
  const int tokens = min(plain_pass_tokens, static_cast<int>(x.rows) - first_token);

  float sums[plain_pass_tokens][2] = {};
  for (int chunk = warp; chunk < w.layout.chunks; chunk += block_warps) {
#pragma unroll 2
    for (int step = 0; step < chunk_steps; ++step) {
      for_each_weight(w, tile, chunk, step, lane, [&](int input, float2 weights) {
#pragma unroll
        for (int token = 0; token < plain_pass_tokens; ++token) {
          if (token == tokens) break;
          const float activation = load_element(x, first_token + token, input);
          sums[token][0] = __fmaf_rn(activation, weights.x, sums[token][0]);
          sums[token][1] = __fmaf_rn(activation, weights.y, sums[token][1]);
        }
      });
    }
  }

#pragma unroll
  for (int token = 0; token < plain_pass_tokens; ++token) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float sum = sums[token][half];
      sum += __shfl_xor_sync(~0U, sum, 1);
      sum += __shfl_xor_sync(~0U, sum, 2);
      if (lane % 4 == 0) warp_sums[warp][token][Layout::nibble_row(lane, half)] = sum;
    }
  }
  __syncthreads();

  const int token = lane % 4 * 2;
  const int quad = lane / 4;
  const int output = tile * tile_rows + quad;
  const ResultQuad results(epilogue, first_token + token, output, token + 1 < tokens,
                           output + tile_quads < w.layout.rows);
  if (warp > 0 || token >= tokens || output >= w.layout.rows) return;
  float totals[4] = {};
  for (const auto& of_warp : warp_sums) {
#pragma unroll
    for (int i = 0; i < 4; ++i) totals[i] += of_warp[token + i % 2][quad + i / 2 * tile_quads];
  }
  results.finish(totals);
}

// A block takes one chunk at a time, and each of its warps one step of it.
__global__ void __launch_bounds__(block_threads) dequantize_kernel(Weights w, View out) {
  static_assert(block_warps == chunk_steps);
  const int lane = threadIdx.x % warp_lanes;
  const int tile = blockIdx.x;
  const int row = tile * tile_rows + Layout::nibble_row(lane, 0);
  for (int chunk = blockIdx.y; chunk < w.layout.chunks; chunk += gridDim.y) {
    for_each_weight(w, tile, chunk, threadIdx.x / warp_lanes, lane, [&](int input, float2 weights) {
      if (row < w.layout.rows) store_element(out, row, input, weights.x);
      if (row + tile_quads < w.layout.rows) store_element(out, row + tile_quads, input, weights.y);
    });
  }
}

}  // namespace

int oldest_compiled_architecture() { return std::min({__CUDA_ARCH_LIST__}) / 10; }

int load_plain_kernels() {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, dequantize_kernel), "loading nybble's kernels");
  check(cudaFuncGetAttributes(&attributes, plain_kernel), "loading nybble's kernels");
  return attributes.ptxVersion;
}

void launch_plain(const View& x, const Weights& w, const Epilogue& epilogue, cudaStream_t stream) {
  const cudaLaunchConfig_t config{
      .gridDim = dim3(ceil_div(w.layout.rows, tile_rows), ceil_div<int64_t>(x.rows, plain_pass_tokens)),
      .blockDim = dim3(block_threads),
      .stream = stream};
  check(cudaLaunchKernelEx(&config, plain_kernel, x, w, epilogue), "launching a matmul");
}

void launch_dequantize(const Weights& w, const View& weights, cudaStream_t stream) {
  const cudaLaunchConfig_t config{
      .gridDim = dim3(ceil_div(w.layout.rows, tile_rows), std::min<int64_t>(w.layout.chunks, max_passes)),
      .blockDim = dim3(block_threads),
      .stream = stream};
  check(cudaLaunchKernelEx(&config, dequantize_kernel, w, weights), "launching a dequantization");
}

}  // namespace nybble::impl::cuda
