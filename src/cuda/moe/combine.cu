// Adds up each token's pairs in the order of its choices, and writes y. It only moves memory, so a thread takes 16
// bytes of a row, and has the loads of several pairs in flight.
#include "cuda/common/elements.cuh"
#include "cuda/driver/launch.hpp"
#include "cuda/moe/routing.hpp"
#include "cuda/ptx/pdl.cuh"

namespace nybble::impl::cuda {
namespace {

struct Combining {
  View results;          // whose rows are padded to whole vectors
  const float* weights;  // null for ones
  int summed;
  unsigned row_ctas;
  bool y_has_vectors;
  Epilogue epilogue;
};

template <class Element>
__device__ Element* element_at(const View& view, int row, int column) {
  return reinterpret_cast<Element*>(view.data) + row * view.row_stride + column;
}

template <class Element>
struct alignas(copy_bytes) Vector {
  static constexpr int size = copy_bytes / sizeof(Element);

  __device__ static Vector load(const View& view, int row, int column) {
    const uint4 bits = __ldcg(reinterpret_cast<const uint4*>(element_at<Element>(view, row, column)));
    Vector vector;
    memcpy(vector.values, &bits, sizeof bits);
    return vector;
  }

  Element values[size];
};

__device__ int place_of(const Sorting& sorting, int pair) {
  if (!sorting.is_lone) return __ldcg(sorting.places + pair);
  return sorting.ids.expert_of(pair) >= 0 ? pair : -1;
}

template <class Element>
__device__ void write_y(const Combining& call, int row, int column, float (&sums)[Vector<Element>::size]) {
  const Epilogue& epilogue = call.epilogue;
  Vector<Element> y;
#pragma unroll
  for (int i = 0; i < y.size; ++i) {
    if (column + i >= epilogue.y.columns) break;
    float value = __fmul_rn(epilogue.alpha, sums[i]);
    if (epilogue.c.data != nullptr) value = __fmaf_rn(epilogue.beta, load_element(epilogue.c, row, column + i), value);
    if constexpr (sizeof(Element) == 2) {
      y.values[i] = to_16_bits(epilogue.y.dtype == DType::f16, value);
    } else {
      y.values[i] = value;
    }
    if (!call.y_has_vectors) *element_at<Element>(epilogue.y, row, column + i) = y.values[i];
  }
  if (call.y_has_vectors) *reinterpret_cast<Vector<Element>*>(element_at<Element>(epilogue.y, row, column)) = y;
}

template <class Element>
__global__ void __launch_bounds__(small_cta_threads) combine_kernel(Combining call, Sorting sorting) {
  constexpr int batch = 8;
  ptx::pdl_trigger();
  const int row = blockIdx.x / call.row_ctas;
  const int column = (blockIdx.x % call.row_ctas * small_cta_threads + threadIdx.x) * Vector<Element>::size;
  const int end = (row + 1) * call.summed;
  if (column >= call.results.columns) return;

  float sums[Vector<Element>::size] = {};
#pragma unroll 1
  for (int first = row * call.summed; first < end; first += batch) {
    int places[batch];
    float weights[batch];
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      const int pair = first + i;
      places[i] = pair < end ? place_of(sorting, pair) : -1;
      weights[i] = pair < end && call.weights != nullptr ? __ldcg(call.weights + pair) : 1;
    }
    ptx::pdl_wait();
    Vector<Element> terms[batch] = {};
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      if (places[i] >= 0) terms[i] = Vector<Element>::load(call.results, places[i], column);
    }
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      const float weight = places[i] >= 0 ? weights[i] : 0;
#pragma unroll
      for (int j = 0; j < Vector<Element>::size; ++j)
        sums[j] = __fmaf_rn(weight, to_float(call.results.dtype, terms[i].values[j]), sums[j]);
    }
  }
  write_y<Element>(call, row, column, sums);
}

}  // namespace

void load_combine_kernels() {
  keep_shared_memory_large(combine_kernel<uint16_t>);
  keep_shared_memory_large(combine_kernel<float>);
}

void launch_combine(const RoutedCall& call, const Sorting& sorting, bool pdl, cudaStream_t stream) {
  const View& y = call.epilogue.y;
  const int vector_size = copy_bytes / size_of(y.dtype);
  const Combining combining{
      .results = call.products.back().epilogue.y,
      .weights = reinterpret_cast<const float*>(call.routes.result_weights().data),
      .summed = static_cast<int>(call.routes.summed()),
      .row_ctas = static_cast<unsigned>(ceil_div<int64_t>(y.columns, int64_t{vector_size} * small_cta_threads)),
      .y_has_vectors =
          y.position() % copy_bytes == 0 && y.columns % vector_size == 0 && y.row_stride % vector_size == 0,
      .epilogue = call.epilogue};
  launch(y.dtype == DType::f32 ? combine_kernel<float> : combine_kernel<uint16_t>,
         {.grid = dim3(y.rows * combining.row_ctas), .threads = small_cta_threads, .pdl = pdl, .stream = stream},
         combining, sorting);
}

}  // namespace nybble::impl::cuda
