// How the GEMM's producer copies the rows of a sorted product, which lie anywhere in x. TMA could only copy them one
// by one, and takes too long over each.
//
// Eight lanes copy a row, 128 bytes at a time, so a warp copies four. The warps take such fours in turn.
#pragma once

#include "cuda/gemm/cta.cuh"
#include "cuda/ptx/cp_async.cuh"

namespace nybble::impl::cuda {

template <class Form>
class SortedRows {
 public:
  // The lanes of a warp share out the places of its rows.
  __device__ SortedRows(const GemmCall& call, const CtaTile<Form>& cta_tile, int warp, int warps, unsigned lane)
      : call_(call), rows_(cta_tile.tokens * rows_per_token), warp_(warp), warps_(warps), lane_(lane) {
#pragma unroll
    for (int i = 0; i < rounds; ++i) {
      const int row = ((i * round_turns + lane / warp_rows) * warps + warp) * warp_rows + lane % warp_rows;
      sources_[i] = source_row(call.batches, cta_tile.first_token * rows_per_token + min(row, rows_ - 1));
    }
  }

  // Rows past the batch keep whatever was there, or repeat its last. Columns past K become zeros.
  __device__ void copy(int chunk, const Pipeline& pipeline) const {
    const int unit = lane_ % row_lanes;
    const int column = chunk * chunk_columns + unit * (copy_bytes / Form::x_column_bytes);
    const int columns_left = call_.w.layout.columns - column;
    const std::byte* from = call_.x.data + int64_t{column} * Form::x_column_bytes;
    int first_row = warp_ * warp_rows;
#pragma unroll
    for (int i = 0; i < rounds; ++i) {
      const int end = min(rows_, (i + 1) * warp_lanes * warps_);
#pragma unroll 1
      for (int keeper = lane_ / row_lanes; first_row < end; keeper += warp_rows, first_row += warps_ * warp_rows) {
        const std::byte* row =
            from + __shfl_sync(~0U, sources_[i], keeper) * (call_.x.row_stride * Form::x_column_bytes);
        const ptx::SharedAddress to = pipeline.stage() + x_offset<Form>(first_row + lane_ / row_lanes, unit);
        if constexpr (Form::fp8) {
          ptx::cp_async(to, row);  // it is padded already
        } else {
          ptx::cp_async_or_zeros(to, row, columns_left <= 0);
          ptx::cp_async_or_zeros(to + Form::half_bytes, row + GemmGeometry::x_pitch,
                                 columns_left <= GemmGeometry::half_columns);
        }
      }
    }
    pipeline.x_full().arrive_after_cp_async();
  }

 private:
  static constexpr int rows_per_token = Form::block_m / Form::block_tokens;
  static constexpr int row_lanes = GemmGeometry::x_pitch / copy_bytes;
  static constexpr int warp_rows = warp_lanes / row_lanes;

  // In a round, each lane keeps the place of one row. At least three warps copy.
  static constexpr int round_turns = warp_lanes / warp_rows;
  static constexpr int rounds = ceil_div(Form::block_m, (warpgroup_warps - 1) * warp_lanes);

  const GemmCall& call_;
  int rows_;
  int warp_;
  int warps_;
  unsigned lane_;
  unsigned sources_[rounds];
};

}  // namespace nybble::impl::cuda
