// The kernels around a routed product:
//
//   sort ─▶ place rows ─▶ product ─▶ [place rows] ─▶ product ─▶ combine
//
// With PDL, each may start before the last has ended. Placing rows triggers its successor only once the sort is over,
// so all that follows can read the tables, and fetch its experts' weights, without waiting.
//
// A lone token needs neither of the first two. Its products read the ids themselves, and the first waits for them.
#include <algorithm>

#include "cuda/common/epilogue.cuh"
#include "cuda/common/gather.cuh"
#include "cuda/driver/launch.hpp"
#include "cuda/moe/routing.hpp"
#include "cuda/ptx/pdl.cuh"

namespace nybble::impl::cuda {
namespace {

// One such CTA fits beside two of the GEMV's.
constexpr int cta_threads = 128;
constexpr int max_sort_threads = max_experts;

// The rows and each table's batches before an expert's are summed together, as fields of one word.
constexpr int field_bits = 20;
static_assert(max_pairs < 1 << field_bits);
__device__ int field(uint64_t word, int index) { return word >> index * field_bits & ((1 << field_bits) - 1); }

struct Sums {
  uint64_t before;
  uint64_t total;
};

__device__ Sums sum_over_cta(uint64_t own) {
  __shared__ uint64_t warp_totals[max_sort_threads / warp_lanes];
  const unsigned lane = threadIdx.x % warp_lanes;
  uint64_t running = own;
#pragma unroll
  for (int distance = 1; distance < warp_lanes; distance *= 2) {
    const uint64_t earlier = __shfl_up_sync(~0U, running, distance);
    if (lane >= distance) running += earlier;
  }
  if (lane == warp_lanes - 1) warp_totals[threadIdx.x / warp_lanes] = running;
  __syncthreads();
  Sums sums{running - own, 0};
#pragma unroll 4
  for (unsigned warp = 0; warp < blockDim.x / warp_lanes; ++warp) {
    sums.total += warp_totals[warp];
    if (warp < threadIdx.x / warp_lanes) sums.before += warp_totals[warp];
  }
  return sums;
}

// A counting sort in one CTA, with a thread for each expert. The order within an expert is left to chance, because no
// row's bits depend on its place.
__global__ void __launch_bounds__(max_sort_threads, 1)
    sort_kernel(const int* ids, unsigned sharing_x, Sorting sorting) {
  __shared__ int counters[max_sort_threads];
  const int thread = threadIdx.x;
  const auto exists = [&](int id) { return id >= 0 && id < sorting.experts; };
  ptx::pdl_trigger();
  counters[thread] = 0;
  __syncthreads();
  ptx::pdl_wait();
#pragma unroll 4
  for (int pair = thread; pair < sorting.pairs; pair += blockDim.x) {
    if (const int id = ids[pair]; exists(id)) atomicAdd(&counters[id], 1);
  }
  __syncthreads();

  const int count = counters[thread];
  uint64_t own = count;
#pragma unroll
  for (int product = 0; product < Sorting::max_products; ++product) {
    own |= uint64_t{ceil_div<unsigned>(count, sorting.batch_tokens[product])} << (1 + product) * field_bits;
  }
  const Sums sums = sum_over_cta(own);
  const int first_row = field(sums.before, 0);
  counters[thread] = first_row;
  __syncthreads();

#pragma unroll 1
  for (int pair = thread; pair < sorting.pairs; pair += blockDim.x) {
    const int id = ids[pair];
    const int place = exists(id) ? atomicAdd(&counters[id], 1) : -1;
    sorting.places[pair] = place;
    if (place >= 0) sorting.rows[place] = {static_cast<int>(pair / sharing_x), id};
    if (pair >= field(sums.total, 0)) sorting.rows[pair] = {0, -1};
  }
#pragma unroll
  for (int product = 0; product < Sorting::max_products; ++product) {
    if (sorting.capacities[product] == 0) break;
    const int tokens = sorting.batch_tokens[product];
    Batch* batch = sorting.tables[product] + field(sums.before, 1 + product);
#pragma unroll 1
    for (int done = 0; done < count; done += tokens) *batch++ = {thread, first_row + done, min(tokens, count - done)};
#pragma unroll 1
    for (int index = field(sums.total, 1 + product) + thread; index < sorting.capacities[product];
         index += blockDim.x) {
      sorting.tables[product][index] = {};
    }
  }
}

// A thread takes four columns, `loads` times. `whole` columns lie in aligned vectors, in the stored order.
constexpr int loads = 4;

template <class Element>
__global__ void __launch_bounds__(cta_threads)
    place_rows_kernel(View x, bool is_sorted, int whole, Weights w, const SortedRow* rows, View placed) {
  ptx::pdl_wait();
  ptx::pdl_trigger();
  const int place = blockIdx.y;
  const SortedRow row = rows[place];
  if (row.expert < 0) return;
  const int source = is_sorted ? place : row.source;
  const auto column_of = [](int i) -> int { return ((blockIdx.x * loads + i) * cta_threads + threadIdx.x) * 4; };
  FourColumns<Element> columns[loads];
#pragma unroll
  for (int i = 0; i < loads; ++i) {
    if (column_of(i) < whole) {
      columns[i].load_vector(x, source, column_of(i));
    } else {
      columns[i].load(x, source, inputs_of(expert_of(w, row.expert), column_of(i)));
    }
  }
#pragma unroll
  for (int i = 0; i < loads; ++i) {
    if (column_of(i) >= placed.columns) break;
    auto* to = reinterpret_cast<uint16_t*>(placed.data) + column_of(i);
    columns[i].store_as_rows(
        place, [&](int at, uint2 bits) { *reinterpret_cast<uint2*>(to + at * placed.row_stride) = bits; });
  }
}

// A thread takes four columns of a row of y. A batch of its pairs' loads is in flight at once.
template <class Element>
__global__ void __launch_bounds__(cta_threads) combine_kernel(View results, const int* places, LoneToken lone,
                                                              const float* weights, int summed, Epilogue epilogue) {
  constexpr int batch = 4;
  ptx::pdl_trigger();
  const int column = (blockIdx.x * cta_threads + threadIdx.x) * 4;
  const int row = blockIdx.y;
  const int end = (row + 1) * summed;
  const auto place_of = [&](int pair) {
    if (pair >= end || column >= results.columns) return -1;
    return lone.ids == nullptr ? __ldcg(places + pair) : lone.exists(__ldcg(lone.ids + pair)) ? pair : -1;
  };
  int next_places[batch];
#pragma unroll
  for (int i = 0; i < batch; ++i) next_places[i] = place_of(row * summed + i);
  ptx::pdl_wait();

  float sums[4] = {};
#pragma unroll 1
  for (int first = row * summed; first < end; first += batch) {
    FourColumns<Element> terms[batch];
    float factors[batch] = {};
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      if (next_places[i] >= 0) {
        terms[i].load_vector(results, next_places[i], column);
        factors[i] = weights != nullptr ? weights[first + i] : 1;
      }
      next_places[i] = place_of(first + batch + i);
    }
#pragma unroll
    for (int i = 0; i < batch * 4; ++i) {
      sums[i % 4] = __fmaf_rn(factors[i / 4], to_float(results.dtype, terms[i / 4].values[i % 4]), sums[i % 4]);
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (column + i >= results.columns) break;
    float value = __fmul_rn(epilogue.alpha, sums[i]);
    if (epilogue.c.data != nullptr) value = __fmaf_rn(epilogue.beta, load_element(epilogue.c, row, column + i), value);
    store_element(epilogue.y, row, column + i, value);
  }
}

}  // namespace

void load_routing_kernels() {
  keep_shared_memory_large(sort_kernel);
  keep_shared_memory_large(place_rows_kernel<uint16_t>);
  keep_shared_memory_large(place_rows_kernel<float>);
  keep_shared_memory_large(combine_kernel<uint16_t>);
  keep_shared_memory_large(combine_kernel<float>);
}

void launch_sort(const RoutedCall& call, const Sorting& sorting, bool pdl, cudaStream_t stream) {
  const int threads = round_up(std::clamp(sorting.pairs, sorting.experts, max_sort_threads), warp_lanes);
  launch(sort_kernel, {.grid = dim3(1), .threads = threads, .pdl = pdl, .stream = stream},
         reinterpret_cast<const int*>(call.routes.ids.data), static_cast<unsigned>(call.sharing_x()), sorting);
}

View launch_place_rows(const View& x, bool is_sorted, const Weights& w, const Sorting& sorting, std::byte* scratch,
                       bool pdl, cudaStream_t stream) {
  const int64_t columns = prepared_columns(w.layout);
  const View placed{scratch, x.dtype, sorting.pairs, columns, columns};
  const bool has_vectors =
      w.column_map == nullptr && x.position() % (4 * size_of(x.dtype)) == 0 && (x.rows == 1 || x.row_stride % 4 == 0);
  launch(x.dtype == DType::f32 ? place_rows_kernel<float> : place_rows_kernel<uint16_t>,
         {.grid = dim3(ceil_div<int64_t>(columns, cta_threads * loads * 4), sorting.pairs),
          .threads = cta_threads,
          .pdl = pdl,
          .stream = stream},
         x, is_sorted, has_vectors ? w.layout.columns / 4 * 4 : 0, w, static_cast<const SortedRow*>(sorting.rows),
         placed);
  return placed;
}

void launch_combine(const RoutedCall& call, const Sorting& sorting, const LoneToken& lone, bool pdl,
                    cudaStream_t stream) {
  const View& results = call.products.back().epilogue.y;
  launch(results.dtype == DType::f32 ? combine_kernel<float> : combine_kernel<uint16_t>,
         {.grid = dim3(ceil_div<int64_t>(results.columns, cta_threads * 4), call.epilogue.y.rows),
          .threads = cta_threads,
          .pdl = pdl,
          .stream = stream},
         results, static_cast<const int*>(sorting.places), lone,
         reinterpret_cast<const float*>(call.routes.weights.data), static_cast<int>(call.routes.summed()),
         call.epilogue);
}

}  // namespace nybble::impl::cuda
