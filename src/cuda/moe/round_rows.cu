// Rounds the x of a sorted product to FP8. A token is rounded once for all of its pairs, unless each expert has its own
// order of columns. Every pair gets a scale at its place, which also holds the weight of its input.
#include "cuda/common/round_row.cuh"
#include "cuda/moe/routing.hpp"
#include "cuda/ptx/pdl.cuh"

namespace nybble::impl::cuda {
namespace {

enum class Rows {
  stay,    // the caller's, which the product then gathers
  sorted,  // the caller's, which go to their places
  placed   // the last product's y, whose rows are in their places already
};

template <class Element>
__global__ void __launch_bounds__(RowRounding::max_threads, RowRounding::least_ctas<Element>)
    round_rows_kernel(RowRounding call, Weights w, Sorting sorting, Rows rows, int sharing_x) {
  ptx::pdl_wait();
  ptx::pdl_trigger();
  const int row = call.row();
  const bool stays = rows == Rows::stay;
  if (row >= (stays ? call.x.rows : sorting.pairs)) return;
  const SortedRow sorted = stays ? SortedRow{row, 0, 1} : load_sorted_row(sorting.rows + row);
  if (sorted.expert < 0) return;
  const float scale =
      round_row<Element>(call, expert_of(w, sorted.expert), rows == Rows::placed ? row : sorted.source, row);
  if (!stays) {
    if (call.thread() == 0) call.rounded.scales[row] = rows == Rows::placed ? scale : scale * sorted.weight;
    return;
  }
#pragma unroll 1
  for (int i = call.thread(); i < sharing_x; i += call.row_threads) {
    const int place = __ldcg(sorting.places + row * sharing_x + i);
    if (place >= 0) call.rounded.scales[place] = scale * __ldcg(&sorting.rows[place].weight);
  }
}

}  // namespace

void load_round_rows_kernels() {
  keep_shared_memory_large(round_rows_kernel<uint16_t>);
  keep_shared_memory_large(round_rows_kernel<float>);
}

const SortedRow* launch_round_rows(const RoutedCall& call, int product, const Weights& w, const Sorting& sorting,
                                   const RoundedX& rounded, bool pdl, cudaStream_t stream) {
  const View& x = call.x_of(product);
  const Rows rows = product > 0 ? Rows::placed : w.column_map != nullptr ? Rows::sorted : Rows::stay;
  const RowRounding rounding(x, w, rounded);
  launch(x.dtype == DType::f32 ? round_rows_kernel<float> : round_rows_kernel<uint16_t>,
         rounding.launch_for(rows == Rows::stay ? x.rows : sorting.pairs, pdl, stream), rounding, w, sorting, rows,
         static_cast<int>(call.sharing_x()));
  return rows == Rows::stay ? sorting.rows : nullptr;
}

}  // namespace nybble::impl::cuda
