// What the plans of both tensor-core kernels are bound by.
#pragma once

#include "cuda/layout/layout.hpp"

namespace nybble::impl::cuda {

inline constexpr int max_split_k = 8;  // the largest portable cluster
inline constexpr int max_stages = 12;

// A barrier for the sums; three and a note for each stage; and a note for each of 16 warps. See common/work_queue.cuh.
inline constexpr int note_bytes = 16;
inline constexpr int notes_offset = 640;
inline constexpr int sink_offset = notes_offset + 16 * note_bytes;  // for copies that only serve to fill L1
inline constexpr int sink_bytes = 4 * warp_lanes;
inline constexpr int barrier_bytes = sink_offset + sink_bytes;

// The hardware keeps this much shared memory for itself, with every CTA.
inline constexpr int reserved_shared_bytes = 1024;

// Of shared memory: see dequant/lookup.cuh.
inline constexpr int subscale_lookup_bytes = 1024;
inline constexpr int level_lookup_bytes = 32768;
constexpr int lookup_bytes(const Layout& layout) {
  return (layout.has_lookups() ? subscale_lookup_bytes : 0) + (layout.family == Family::table ? level_lookup_bytes : 0);
}

// A TMA copy of x is at most 256 elements wide, so its map takes several columns for one.
inline constexpr int tma_element_bytes = 8;
inline constexpr int tma_element_columns = tma_element_bytes / 2;
inline constexpr int max_box_bytes = 256 * tma_element_bytes;

// Tensor cores take activations eight rows at a time, an x tile. An f32 token takes two such rows: see
// common/gather.cuh.
inline constexpr int operand_rows = 8;
constexpr int x_rows_per_token(DType x_type) { return x_type == DType::f32 ? 2 : 1; }

inline constexpr int max_x_rows = 2 * operand_rows;  // in one pass of the GEMV

// Of an x that has been gathered into scratch.
constexpr int64_t prepared_columns(const Layout& layout) { return int64_t{layout.chunks} * chunk_columns; }

// Of one that has been rounded to FP8: the rows, and then their scales.
constexpr int64_t rounded_bytes(const Layout& layout, int64_t tokens) {
  return tokens * prepared_columns(layout) + round_up<int64_t>(tokens * 4, copy_bytes);
}

// What a split-K keeps in scratch: each slice's sums, as ResultQuads, and the unit in which each output's count.
constexpr int64_t slice_sums_bytes(const Layout& layout, int64_t x_rows, int split_k) {
  return ceil_div(layout.rows, 2) * (split_k * ceil_div<int64_t>(x_rows, 2) * 16 + 8);
}

// A product with more sums than this fills any GPU without a split.
inline constexpr int64_t max_slice_sums_bytes = 8 << 20;

}  // namespace nybble::impl::cuda
