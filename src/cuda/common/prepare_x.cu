// Gathers x once into the caller's scratch, as rows that the tensor-core kernels can copy. Without this, every one of
// their CTAs gathers the same x for itself.
#include <algorithm>

#include "cuda/common/blob_guard.cuh"
#include "cuda/common/gather.cuh"
#include "cuda/common/prepare_x.hpp"
#include "cuda/ptx/pdl.cuh"

namespace nybble::impl::cuda {
namespace {

// One such CTA fits beside two of the GEMV's, and so displaces none.
constexpr int cta_threads = 128;

template <class Element>
__global__ void __launch_bounds__(cta_threads) prepare_kernel(View x, Weights w, View prepared) {
  const int column = (blockIdx.x * cta_threads + threadIdx.x) * 4;
  ptx::pdl_trigger();  // the next kernel needs nothing from here to fetch its weights
  wait_for_blob(w, [] {});
  const int4 inputs = inputs_of(w, column);
  ptx::pdl_wait();
  if (column >= prepared.columns) return;
  auto* to = reinterpret_cast<uint16_t*>(prepared.data) + column;
#pragma unroll 1
  for (int token = blockIdx.y; token < x.rows; token += gridDim.y) {
    FourColumns<Element> columns;
    columns.load(x, token, inputs);
    columns.store_as_rows(
        token, [&](int row, uint2 bits) { *reinterpret_cast<uint2*>(to + row * prepared.row_stride) = bits; });
  }
}

}  // namespace

void load_prepare_kernels() {
  keep_shared_memory_large(prepare_kernel<uint16_t>);
  keep_shared_memory_large(prepare_kernel<float>);
}

View launch_prepare(const View& x, const Weights& w, std::byte* scratch, int sms, bool pdl, cudaStream_t stream) {
  const int64_t columns = prepared_columns(w.layout);
  const View prepared{scratch, x.dtype, x.rows, columns, columns};

  const int64_t row_ctas = ceil_div<int64_t>(columns, cta_threads * 4);
  // One wave for a small batch. A large one needs more loads in flight than that has.
  const int64_t grid_rows = x.rows > max_x_rows ? ceil_div<int64_t>(x.rows, 4) : sms / row_ctas;
  // CTAs that start early crowd onto the few SMs that are idle then. Through a column map, each SM reads only about
  // one element a clock.
  const bool may_crowd = w.column_map == nullptr || x.rows <= operand_rows;
  launch(x.dtype == DType::f32 ? prepare_kernel<float> : prepare_kernel<uint16_t>,
         {.grid = dim3(row_ctas, std::clamp<int64_t>(grid_rows, 1, x.rows)),
          .threads = cta_threads,
          .pdl = pdl && may_crowd,
          .stream = stream},
         x, w, prepared);
  return prepared;
}

}  // namespace nybble::impl::cuda
