// Writes each pair's row of x to its place in scratch, for a product that cannot copy it from where it lies.
#include "cuda/common/elements.cuh"
#include "cuda/common/gather.cuh"
#include "cuda/driver/launch.hpp"
#include "cuda/moe/routing.hpp"
#include "cuda/ptx/pdl.cuh"

namespace nybble::impl::cuda {
namespace {

struct Placing {
  View x;
  View placed;
  bool is_first;  // or else x is the last product's y, whose rows are in their places already
  int sharing_x;
  const float* weights;  // null unless the rows are to be weighted
  int vector_columns;    // so many lie in aligned vectors, in the stored order
};

__device__ SortedRow row_at(const Placing& call, const Sorting& sorting, int place) {
  if (!sorting.is_lone) {
    const SortedRow row = load_sorted_row(sorting.rows + place);
    return {call.is_first ? row.source : place, row.expert, row.weight};
  }
  return {call.is_first ? place / call.sharing_x : place, sorting.ids.expert_of(place),
          call.weights != nullptr ? __ldcg(call.weights + place) : 1};
}

__device__ float weighted(DType /*dtype*/, float value, float weight) { return __fmul_rn(value, weight); }
__device__ uint16_t weighted(DType dtype, uint16_t bits, float weight) {
  return to_16_bits(dtype == DType::f16, __fmul_rn(to_float(dtype, bits), weight));
}

// A thread takes four columns, so many times.
constexpr int loads = 4;

template <class Element>
__global__ void __launch_bounds__(small_cta_threads) place_rows_kernel(Placing call, Weights w, Sorting sorting) {
  ptx::pdl_wait();
  ptx::pdl_trigger();
  const auto row_ctas = static_cast<unsigned>(ceil_div<int64_t>(call.placed.columns, small_cta_threads * loads * 4));
  const int place = blockIdx.x / row_ctas;
  const SortedRow row = row_at(call, sorting, place);
  if (row.expert < 0) return;
  const auto column_of = [&](int i) -> int {
    return ((blockIdx.x % row_ctas * loads + i) * small_cta_threads + threadIdx.x) * 4;
  };
  FourColumns<Element> columns[loads];
  int4 inputs[loads] = {};
#pragma unroll
  for (int i = 0; i < loads; ++i) {
    if (column_of(i) < call.vector_columns) {
      columns[i].load_vector(call.x, row.source, column_of(i));
    } else {
      inputs[i] = inputs_of(expert_of(w, row.expert), column_of(i));
      columns[i].load(call.x, row.source, inputs[i]);
    }
  }
#pragma unroll
  for (int i = 0; i < loads; ++i) {
    if (column_of(i) >= call.placed.columns) break;
    const int input[4] = {inputs[i].x, inputs[i].y, inputs[i].z, inputs[i].w};
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      // Padding stays 0, even for a weight that is not finite.
      Element& value = columns[i].values[j];
      if (call.weights != nullptr && input[j] != no_input) value = weighted(call.x.dtype, value, row.weight);
    }
    auto* to = reinterpret_cast<uint16_t*>(call.placed.data) + column_of(i);
    columns[i].store_as_rows(
        place, [&](int at, uint2 bits) { *reinterpret_cast<uint2*>(to + at * call.placed.row_stride) = bits; });
  }
}

}  // namespace

void load_place_rows_kernels() {
  keep_shared_memory_large(place_rows_kernel<uint16_t>);
  keep_shared_memory_large(place_rows_kernel<float>);
}

View launch_place_rows(const RoutedCall& call, int product, const Weights& w, const Sorting& sorting,
                       std::byte* scratch, bool pdl, cudaStream_t stream) {
  const View& x = call.x_of(product);
  const int64_t columns = prepared_columns(w.layout);
  const bool has_vectors =
      w.column_map == nullptr && x.position() % (4 * size_of(x.dtype)) == 0 && (x.rows == 1 || x.row_stride % 4 == 0);
  const Placing placing{
      .x = x,
      .placed = {scratch, x.dtype, sorting.pairs, columns, columns},
      .is_first = product == 0,
      .sharing_x = static_cast<int>(call.sharing_x()),
      .weights = product == 0 ? reinterpret_cast<const float*>(call.routes.input_weights().data) : nullptr,
      .vector_columns = has_vectors ? w.layout.columns / 4 * 4 : 0};
  launch(x.dtype == DType::f32 ? place_rows_kernel<float> : place_rows_kernel<uint16_t>,
         {.grid = dim3(ceil_div<int64_t>(columns, small_cta_threads * loads * 4) * sorting.pairs),
          .threads = small_cta_threads,
          .pdl = pdl,
          .stream = stream},
         placing, w, sorting);
  return placing.placed;
}

}  // namespace nybble::impl::cuda
