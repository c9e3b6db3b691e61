#include "cuda/common/round_row.cuh"
#include "cuda/ptx/pdl.cuh"

namespace nybble::impl::cuda {
namespace {

template <class Element>
__global__ void __launch_bounds__(RowRounding::max_threads, RowRounding::least_ctas<Element>)
    round_kernel(RowRounding call, Weights w, View x_scales) {
  ptx::pdl_wait();
  ptx::pdl_trigger();
  const int row = call.row();
  if (row >= call.x.rows) return;
  const float given = sizeof(Element) == 1 ? load_element(x_scales, row, 0) : 1;
  const float scale = round_row<Element>(call, w, row, row);
  if (call.thread() == 0) call.rounded.scales[row] = scale * given;
}

constexpr int widening_threads = 128;
constexpr int widened_columns = 8;  // by a thread

// The grid is (CTAs of a row, rows).
__global__ void __launch_bounds__(widening_threads) widen_kernel(View x, View x_scales, View wide) {
  ptx::pdl_trigger();
  ptx::pdl_wait();
  const int column = (blockIdx.x * widening_threads + threadIdx.x) * widened_columns;
  if (column >= x.columns) return;
  const float scale = load_element(x_scales, blockIdx.y, 0);
  const auto* codes = reinterpret_cast<const uint8_t*>(x.row(blockIdx.y));
  const auto at = [&](int i) { return column + i < x.columns ? to_float(x.dtype, codes[column + i]) * scale : 0; };
  const auto word = [&](int i) { return to_word(DType::bf16, {at(i), at(i + 1)}); };
  reinterpret_cast<uint4*>(wide.row(blockIdx.y))[column / widened_columns] = {word(0), word(2), word(4), word(6)};
}

}  // namespace

void load_round_kernels() {
  keep_shared_memory_large(round_kernel<uint8_t>);
  keep_shared_memory_large(round_kernel<uint16_t>);
  keep_shared_memory_large(round_kernel<float>);
  keep_shared_memory_large(widen_kernel);
}

void launch_round(const View& x, const View& x_scales, const Weights& w, const RoundedX& rounded, bool pdl,
                  cudaStream_t stream) {
  const RowRounding call(x, w, rounded);
  launch(x.dtype == DType::f32    ? round_kernel<float>
         : x.dtype == DType::e4m3 ? round_kernel<uint8_t>
                                  : round_kernel<uint16_t>,
         call.launch_for(x.rows, pdl, stream), call, w, x_scales);
}

void launch_widen(const View& x, const View& x_scales, const View& wide, bool pdl, cudaStream_t stream) {
  launch(widen_kernel,
         {.grid = dim3(ceil_div<int64_t>(x.columns, int64_t{widening_threads} * widened_columns), x.rows),
          .threads = widening_threads,
          .pdl = pdl,
          .stream = stream},
         x, x_scales, wide);
}

}  // namespace nybble::impl::cuda
