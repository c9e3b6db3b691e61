// The packed layout of every CUDA kernel.
//
// A tile is 16 rows and a strip is two tiles. A chunk is 128 columns of a strip, with all that is needed to decode
// them. A strip's chunks follow each other, so any stretch of K is one contiguous copy. Rows past N and columns past K
// are padding.
//
//   chunk   codes    [tile][half][lane][step]   32-bit words; a step is 16 columns, and a half is four steps
//           scales   [slot][quad][tile][2]      of rows r and r + 1; a slot for each group in the chunk
//           zeros    [slot][quad][tile][2]      nibbles, only if the matrix has them
//
// A word is one lane's share of a 16 x 16 operand, as both mma.sync and wgmma want it in four registers. With
// quad = lane / 4, r = 2 * quad and c = 2 * (lane % 4), its nibbles are
//
//   nibble   0     1     2     3     4     5     6     7
//   row      r     r+1   r     r+1   r     r+1   r     r+1
//   column   c     c     c+8   c+8   c+1   c+1   c+9   c+9
//
// so register i is nibbles i and i + 4, one shift and one mask away. The tensor cores take the two rows for quad and
// quad + 8; putting neighbours there leaves each lane with adjacent outputs, which it can store without a transpose.
// Codes and zeros are unsigned, whatever they were.
//
// After the strips comes an f32 for each row: the magnitude of its largest finite scale. With it, a kernel that rounds
// weights to 16 bits first brings them into that type's range.
#pragma once

#include <cstddef>
#include <cstdint>
#include <numeric>

#include "core/matrix.hpp"

namespace nybble::impl::cuda {

inline constexpr int warp_lanes = 32;
inline constexpr int tile_rows = 16;
inline constexpr int strip_tiles = 2;
inline constexpr int strip_rows = strip_tiles * tile_rows;
inline constexpr int step_columns = 16;
inline constexpr int chunk_steps = 8;
inline constexpr int chunk_columns = chunk_steps * step_columns;
inline constexpr int chunk_code_bytes = strip_rows * chunk_columns / 2;
inline constexpr int max_chunk_bytes = chunk_code_bytes + chunk_steps * (strip_rows * 4 + strip_rows / 2);

// The unit of asynchronous copies, and so the alignment of every chunk.
inline constexpr int copy_bytes = 16;

struct Layout {
  explicit constexpr Layout(const Format& stored)
      : rows(static_cast<int>(stored.n)),
        columns(static_cast<int>(stored.k)),
        strips(ceil_div(rows, strip_rows)),
        chunks(ceil_div(columns, chunk_columns)),
        group_steps(stored.groups == 1 ? chunks * chunk_steps : static_cast<int>(stored.group_size) / step_columns),
        // At worst a chunk begins as late in a group as the two sizes' common divisor allows.
        slots(ceil_div(group_steps - std::gcd(group_steps, chunk_steps) + chunk_steps, group_steps)),
        scale_type(stored.scale_type),
        has_zeros(stored.has_zeros),
        zeros_offset(chunk_code_bytes + slots * strip_rows * size_of(scale_type)),
        chunk_bytes(zeros_offset + (has_zeros ? slots * strip_rows / 2 : 0)) {}

  constexpr int64_t strip_bytes() const { return int64_t{chunks} * chunk_bytes; }
  constexpr int64_t chunk_offset(int strip, int chunk) const {
    return strip * strip_bytes() + int64_t{chunk} * chunk_bytes;
  }
  constexpr int64_t largest_scales_offset() const { return strips * strip_bytes(); }
  constexpr size_t bytes() const { return largest_scales_offset() + sizeof(float) * strips * strip_rows; }

  constexpr int first_group(int chunk) const { return chunk * chunk_steps / group_steps; }

  // Positions within a chunk: of a word among the codes, and of a row's scale or zero among theirs.
  static constexpr int word_index(int tile, int step, int lane) {
    return ((tile * 2 + step / 4) * warp_lanes + lane) * 4 + step % 4;
  }
  static constexpr int group_index(int slot, int row) {
    return slot * strip_rows + row % tile_rows / 2 * 4 + row / tile_rows * 2 + row % 2;
  }

  // Where in its 16 x 16 operand a nibble of a lane's word belongs.
  static constexpr int nibble_row(int lane, int nibble) { return lane / 4 * 2 + nibble % 2; }
  static constexpr int nibble_column(int lane, int nibble) { return lane % 4 * 2 + nibble / 2 % 2 * 8 + nibble / 4; }

  bool operator==(const Layout&) const = default;

  int rows;
  int columns;
  int strips;
  int chunks;
  int group_steps;
  int slots;
  DType scale_type;
  bool has_zeros;
  int zeros_offset;
  int chunk_bytes;
};

// A packed matrix, as kernels take it.
struct Weights {
  const std::byte* blob;
  const int32_t* column_map;  // null if every column is its own input
  Layout layout;
};

void lay_out(const QuantizedMatrix& stored, std::byte* blob, const Threads& threads);
void read_layout(const std::byte* blob, QuantizedMatrix& stored, const Threads& threads);

}  // namespace nybble::impl::cuda
