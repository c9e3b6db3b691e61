// A counting sort of the pairs by expert. A CTA has a thread for each expert, and takes a run of pairs. Where there are
// several CTAs, a first kernel counts each one's pairs, so that none waits for another.
//
// The order within an expert is left to chance, because no row's bits depend on its place.
#include <algorithm>

#include "cuda/driver/launch.hpp"
#include "cuda/moe/routing.hpp"
#include "cuda/ptx/pdl.cuh"

namespace nybble::impl::cuda {
namespace {

constexpr int max_threads = max_experts;
constexpr int thread_pairs = Sorting::cta_pairs / max_threads;

// The rows and each table's batches before an expert's are summed together, as fields of one word.
constexpr int field_bits = 20;
static_assert(max_16_bit_pairs < 1 << field_bits);
__device__ int field(uint64_t word, int index) { return word >> index * field_bits & ((1 << field_bits) - 1); }

__device__ uint64_t sum_up_to_lane(uint64_t value) {
#pragma unroll
  for (int distance = 1; distance < warp_lanes; distance *= 2) {
    const uint64_t earlier = __shfl_up_sync(~0U, value, distance);
    if (threadIdx.x % warp_lanes >= distance) value += earlier;
  }
  return value;
}

struct Sums {
  uint64_t before;
  uint64_t total;
};

__device__ Sums sum_over_cta(uint64_t own) {
  __shared__ uint64_t warp_totals[max_threads / warp_lanes];
  const unsigned lane = threadIdx.x % warp_lanes;
  const unsigned warp = threadIdx.x / warp_lanes;
  const uint64_t in_warp = sum_up_to_lane(own);
  if (lane == warp_lanes - 1) warp_totals[warp] = in_warp;
  __syncthreads();
  const uint64_t of_warps = sum_up_to_lane(lane < blockDim.x / warp_lanes ? warp_totals[lane] : 0);
  return {__shfl_sync(~0U, of_warps, warp) - warp_totals[warp] + in_warp - own,
          __shfl_sync(~0U, of_warps, warp_lanes - 1)};
}

// A thread's pairs, and where each comes among the CTA's pairs of its expert.
struct CountedPairs {
  __device__ CountedPairs(const Sorting& sorting, int* counters) {
    ptx::pdl_trigger();
    counters[threadIdx.x] = 0;
    __syncthreads();
    ptx::pdl_wait();
#pragma unroll
    for (int i = 0; i < thread_pairs; ++i) experts[i] = pair(i) < sorting.pairs ? sorting.ids.expert_of(pair(i)) : -1;
#pragma unroll
    for (int i = 0; i < thread_pairs; ++i) ranks[i] = experts[i] >= 0 ? atomicAdd(&counters[experts[i]], 1) : 0;
    __syncthreads();
  }

  __device__ static int pair(int i) { return blockIdx.x * Sorting::cta_pairs + i * blockDim.x + threadIdx.x; }

  int experts[thread_pairs];
  int ranks[thread_pairs];
};

__global__ void __launch_bounds__(max_threads, 1) count_kernel(Sorting sorting) {
  __shared__ int counters[max_threads];
  const CountedPairs counted(sorting, counters);
  sorting.counts[blockIdx.x * max_threads + threadIdx.x] = counters[threadIdx.x];
}

// The CTAs share out each expert's batches, and the empty ones after the last.
__device__ void write_tables(const Sorting& sorting, int count, const Sums& sums) {
#pragma unroll
  for (int product = 0; product < Sorting::max_products; ++product) {
    if (sorting.capacities[product] == 0) break;
    const int tokens = sorting.batch_tokens[product];
    Batch* table = sorting.tables[product];
#pragma unroll 1
    for (int batch = blockIdx.x; batch * tokens < count; batch += gridDim.x) {
      table[field(sums.before, 1 + product) + batch] = {
          static_cast<int>(threadIdx.x), field(sums.before, 0) + batch * tokens, min(tokens, count - batch * tokens)};
    }
#pragma unroll 1
    for (int index = field(sums.total, 1 + product) + blockIdx.x * blockDim.x + threadIdx.x;
         index < sorting.capacities[product]; index += gridDim.x * blockDim.x) {
      table[index] = {};
    }
  }
  if (blockIdx.x == 0 && threadIdx.x < Sorting::queues) sorting.items_taken[threadIdx.x] = 0;
}

__global__ void __launch_bounds__(max_threads, 1)
    sort_kernel(Sorting sorting, unsigned sharing_x, const float* input_weights) {
  __shared__ int counters[max_threads];
  const CountedPairs counted(sorting, counters);
  int count = gridDim.x == 1 ? counters[threadIdx.x] : 0;
  int in_earlier_ctas = 0;
  if (gridDim.x > 1) {
#pragma unroll 8
    for (unsigned cta = 0; cta < gridDim.x; ++cta) {
      const int of_cta = __ldcg(sorting.counts + cta * max_threads + threadIdx.x);
      count += of_cta;
      if (cta < blockIdx.x) in_earlier_ctas += of_cta;
    }
  }

  uint64_t own = count;
#pragma unroll
  for (int product = 0; product < Sorting::max_products; ++product)
    own |= uint64_t{ceil_div<unsigned>(count, sorting.batch_tokens[product])} << (1 + product) * field_bits;
  const Sums sums = sum_over_cta(own);
  counters[threadIdx.x] = field(sums.before, 0) + in_earlier_ctas;
  __syncthreads();

#pragma unroll
  for (int i = 0; i < thread_pairs; ++i) {
    const int pair = CountedPairs::pair(i);
    if (pair >= sorting.pairs) break;
    const int expert = counted.experts[i];
    const int place = expert >= 0 ? counters[expert] + counted.ranks[i] : -1;
    sorting.places[pair] = place;
    if (place >= 0) {
      sorting.rows[place] = {static_cast<int>(pair / sharing_x), expert,
                             input_weights != nullptr ? __ldcg(input_weights + pair) : 1};
    }
    if (pair >= field(sums.total, 0)) sorting.rows[pair] = {0, -1, 1};
  }
  write_tables(sorting, count, sums);
}

}  // namespace

void load_sort_kernels() {
  keep_shared_memory_large(count_kernel);
  keep_shared_memory_large(sort_kernel);
}

void launch_sort(const RoutedCall& call, const Sorting& sorting, bool pdl, cudaStream_t stream) {
  const Launch how{.grid = dim3(ceil_div(sorting.pairs, Sorting::cta_pairs)),
                   .threads = round_up(std::clamp(sorting.pairs, sorting.ids.experts, max_threads), warp_lanes),
                   .pdl = pdl,
                   .stream = stream};
  if (how.grid.x > 1) launch(count_kernel, how, sorting);
  launch(sort_kernel, how, sorting, static_cast<unsigned>(call.sharing_x()),
         reinterpret_cast<const float*>(call.routes.input_weights().data));
}

}  // namespace nybble::impl::cuda
