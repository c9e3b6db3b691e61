// Kernels without tensor cores or asynchronous copies: the product on Turing or of a matrix that the others leave, and
// dequantizing on every GPU.
#include "core/column_map.hpp"
#include "cuda/common/blob_guard.cuh"
#include "cuda/common/epilogue.cuh"
#include "cuda/common/gather.cuh"
#include "cuda/dequant/floats.cuh"
#include "cuda/dequant/table.cuh"
#include "cuda/dequant/zero_point.cuh"
#include "cuda/fallback/launch.hpp"

namespace nybble::impl::cuda {
namespace {

constexpr int cta_warps = 8;
constexpr int cta_threads = cta_warps * warp_lanes;

__device__ int input_of(const Weights& w, int column) {
  if (column >= w.layout.columns) return no_input;
  return w.column_map != nullptr ? w.column_map[column] : column;
}

// Calls visit(step, weights) along one tile of a chunk, with this lane's eight weights in the order of their nibbles.
template <int Bits, class Visit>
__device__ void for_each_step(const Weights& w, int tile, int chunk, int lane, const Visit& visit) {
  using Codes = cuda::Codes<Bits>;
  const Layout& layout = w.layout;
  const std::byte* bytes = w.blob + layout.chunk_offset(tile / strip_tiles, chunk);

  Affine affines[2];
  int zeros[2];
  int previous_slot = -1;
#pragma unroll 1
  for (int step = 0; step < chunk_steps; ++step) {
    const auto word = Codes::read(bytes, tile % strip_tiles, step, lane);
    if (const int slot = layout.groups.slot(chunk, step); slot != previous_slot) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = tile * tile_rows + Layout::nibble_row(lane, half);
        affines[half] = load_affine(w, bytes, chunk, step, row);
        const int index = Layout::group_index(slot, row % strip_rows);
        const int implied = layout.family == Family::offset ? 0 : 1 << (Bits - 1);
        zeros[half] = layout.has_zeros ? Codes::zero(bytes + layout.zeros_offset, index) : implied;
      }
      previous_slot = slot;
    }

    float weights[8];
    const auto weigh = [&](const auto& level_of) {
#pragma unroll
      for (int i = 0; i < 8; ++i)
        weights[i] = __fadd_rn(__fmul_rn(affines[i % 2].scale, level_of(i)), affines[i % 2].offset);
    };
    if (Bits == 4 && layout.family == Family::table) {
      if constexpr (Bits == 4) weigh([&](int i) { return TableCodec<Bits>::level(word, i, lookups_of(w).table); });
    } else if (Bits % 4 == 0 && layout.family == Family::floats) {
      if constexpr (Bits % 4 == 0) weigh([&](int i) { return FloatCodec<Bits>::level(word, i, lookups_of(w).table); });
    } else {
      weigh([&](int i) { return ZeroPointCodec<Bits>::level(word, i, zeros[i % 2]); });
    }
    visit(step, weights);
  }
}

// A CTA multiplies one tile by eight tokens. Its warps take the chunks in turn.
template <int Bits>
__global__ void __launch_bounds__(cta_threads, 2)
    fallback_kernel(View x, Weights stack, Epilogue epilogue, Batches batches) {
  __shared__ float warp_x[cta_warps][fallback_pass_tokens][chunk_columns];
  __shared__ float warp_sums[cta_warps][fallback_pass_tokens][tile_rows];
  StampCheck(stack, threadIdx.x < warp_lanes).require();
  const int lane = threadIdx.x % warp_lanes;
  const int warp = threadIdx.x / warp_lanes;
  const int tile = blockIdx.x;
  const Batch batch = batches.are_sorted() ? load_batch(batches, blockIdx.y)
                                           : dense_batch(blockIdx.y, fallback_pass_tokens, static_cast<int>(x.rows));
  const int first_token = batch.first_token;
  const int tokens = batch.tokens;
  if (tokens == 0) return;
  const Weights w = expert_of(stack, batch.expert);

  float sums[fallback_pass_tokens][2] = {};
  for (int chunk = warp; chunk < w.layout.chunks; chunk += cta_warps) {
#pragma unroll
    for (int column = 0; column < chunk_columns; column += warp_lanes) {
      const int input = input_of(w, chunk * chunk_columns + column + lane);
      for (int token = 0; token < tokens; ++token) {
        float value = input == no_input ? 0 : load_element(x, source_row(batches, first_token + token), input);
        if (batches.rows != nullptr && input != no_input)
          value = rounded(x.dtype, __fmul_rn(value, batches.rows[first_token + token].weight));
        warp_x[warp][token][column + lane] = value / sum_unit;
      }
    }
    __syncwarp();
    for_each_step<Bits>(w, tile, chunk, lane, [&](int step, const float(&weights)[8]) {
#pragma unroll
      for (int token = 0; token < fallback_pass_tokens; ++token) {
        if (token == tokens) break;
#pragma unroll
        for (int nibble = 0; nibble < 8; ++nibble) {
          const float activation = warp_x[warp][token][step * step_columns + Layout::nibble_column(lane, nibble)];
          sums[token][nibble % 2] = __fmaf_rn(activation, weights[nibble], sums[token][nibble % 2]);
        }
      }
    });
    __syncwarp();
  }

#pragma unroll
  for (int token = 0; token < fallback_pass_tokens; ++token) {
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
  const int output = tile * tile_rows + Layout::nibble_row(lane, 0);
  if (warp > 0 || token >= tokens || output >= w.layout.rows) return;
  float totals[4] = {};
  for (const auto& of_warp : warp_sums) {
#pragma unroll
    for (int i = 0; i < 4; ++i) totals[i] += of_warp[token + i % 2][Layout::nibble_row(lane, i / 2)];
  }
  ResultQuad(epilogue, batch.expert, first_token + token, output, token + 1 < tokens, output + 1 < w.layout.rows)
      .finish(totals, {sum_unit, sum_unit});
}

// A CTA takes one tile, and its warps the chunks in turn.
// A lane has two pairs of columns of a row. Neighbours swap one, so that a quad's store is a whole sector.
__device__ void store_step(const View& out, int row, int first_column, int lane, const float* weights) {
  const uint32_t low = to_word(out.dtype, {weights[0], weights[4]});
  const uint32_t high = to_word(out.dtype, {weights[2], weights[6]});
  const bool is_odd = lane % 2 != 0;
  const uint32_t swapped = __shfl_xor_sync(~0U, is_odd ? low : high, 1);
  const int column = first_column + lane % 2 * 8 + lane % 4 / 2 * 4;
  if (row >= 0 && column < out.columns)
    reinterpret_cast<uint2*>(out.row(row))[column / 4] = is_odd ? uint2{swapped, high} : uint2{low, swapped};
}

template <int Bits>
__global__ void __launch_bounds__(cta_threads, 2) dequantize_kernel(Weights w, Gate gate, View out) {
  StampCheck(w, threadIdx.x < warp_lanes).require();
  const int lane = threadIdx.x % warp_lanes;
  const int tile = blockIdx.x;
  const bool in_fours = w.column_map == nullptr && out.dtype != DType::f32 && out.columns % 4 == 0 &&
                        out.row_stride % 4 == 0 && reinterpret_cast<uintptr_t>(out.data) % sizeof(uint2) == 0;
  int rows[2];
  for (int half = 0; half < 2; ++half) {
    const int row = tile * tile_rows + Layout::nibble_row(lane, half);
    rows[half] = row < w.layout.rows ? gate.source_row(row, w.layout.rows) : -1;
  }
  for (int chunk = threadIdx.x / warp_lanes; chunk < w.layout.chunks; chunk += cta_warps) {
    for_each_step<Bits>(w, tile, chunk, lane, [&](int step, const float(&weights)[8]) {
      const int first_column = chunk * chunk_columns + step * step_columns;
      if (in_fours) {
        store_step(out, rows[0], first_column, lane, weights);
        store_step(out, rows[1], first_column, lane, weights + 1);
        return;
      }
#pragma unroll
      for (int nibble = 0; nibble < 8; ++nibble) {
        const int input = input_of(w, first_column + Layout::nibble_column(lane, nibble));
        if (rows[nibble % 2] >= 0 && input != no_input) store_element(out, rows[nibble % 2], input, weights[nibble]);
      }
    });
  }
}

struct FallbackKernels {
  int bits;
  decltype(&fallback_kernel<4>) multiply;
  decltype(&dequantize_kernel<4>) dequantize;
};

template <int... Bits>
constexpr std::array fallback_kernels_of{FallbackKernels{Bits, fallback_kernel<Bits>, dequantize_kernel<Bits>}...};
constexpr auto fallback_kernels = fallback_kernels_of<4, 5, 6, 8>;

const FallbackKernels& fallback_for(const Weights& w) {
  return *std::ranges::find(fallback_kernels, w.layout.code_bits, &FallbackKernels::bits);
}

}  // namespace

void load_fallback_kernels() {
  cudaFuncAttributes attributes;
  for (const FallbackKernels& kernels : fallback_kernels) {
    check(cudaFuncGetAttributes(&attributes, kernels.dequantize), "loading nybble's kernels");
    check(cudaFuncGetAttributes(&attributes, kernels.multiply), "loading nybble's kernels");
  }
}

void launch_fallback(const View& x, const Weights& w, const Epilogue& epilogue, const Batches& batches,
                     cudaStream_t stream) {
  const dim3 grid(ceil_div(w.layout.rows, tile_rows), batches.count(x.rows, fallback_pass_tokens));
  launch(fallback_for(w).multiply, {.grid = grid, .threads = cta_threads, .stream = stream}, x, w, epilogue, batches);
}

void launch_dequantize(const Weights& w, const Gate& gate, const View& weights, cudaStream_t stream) {
  const dim3 grid(ceil_div(w.layout.rows, tile_rows));
  launch(fallback_for(w).dequantize, {.grid = grid, .threads = cta_threads, .stream = stream}, w, gate, weights);
}

}  // namespace nybble::impl::cuda
