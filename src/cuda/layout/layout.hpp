// The packed layout of every CUDA kernel.
//
// A tile is 16 rows and a strip is two tiles. A chunk is 128 columns of a strip, with all that is needed to dequantize
// them. A strip's chunks follow each other, so any K slice is one contiguous copy. Rows past N and columns past K
// are padding.
//
//   chunk   codes        [tile][half][lane][step]   32-bit words; a step is 16 columns, and a half is four steps
//           each plane   [slot][quad][tile][2]      of rows r and r + 1; a slot for each value that the chunk needs
//           zeros        [slot][quad][tile][2]      nibbles, only if the matrix has them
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
// Codes and zeros are unsigned, whatever they were. Codes of a table are looked up two at a time, so there a register
// is one byte:
//
//   row      r     r     r     r     r+1   r+1   r+1   r+1
//   column   c     c+1   c+8   c+9   c     c+1   c+8   c+9
//
// The codes of MXFP4 and NVFP4 need no lookup, and have an order of their own: see float4_words.hpp.
//
// A step of wide codes is two words of bytes, the first for columns c and c + 1 and the second for c + 8 and c + 9:
//
//   byte     0     1     2     3
//   row      r     r+1   r     r+1
//   column   c     c     c+1   c+1
//
// A lane's words of a tile are stored in runs, as core/wide_codes.hpp says: [tile][word][lane] for five or six bits,
// and [tile][two steps][lane][word] for eight. Their zero points take a byte each.
//
// What belongs to no chunk follows the strips: see tail.hpp.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <numeric>

#include "core/blob_writer.hpp"
#include "core/matrix.hpp"
#include "core/stamp.hpp"

namespace nybble::impl::cuda {

inline constexpr int warp_lanes = 32;
inline constexpr int tile_rows = 16;
inline constexpr int strip_tiles = 2;
inline constexpr int strip_rows = strip_tiles * tile_rows;
inline constexpr int step_columns = 16;
inline constexpr int chunk_steps = 8;
inline constexpr int chunk_columns = chunk_steps * step_columns;

constexpr int chunk_code_bytes(int bits) { return strip_rows * chunk_columns * bits / 8; }
constexpr int max_chunk_bytes(int bits) { return chunk_code_bytes(bits) + chunk_steps * strip_rows * 2 * (4 + 1); }

// Tensor cores get levels below 16 whatever the width, and scales that are this many times as large. A table has its
// own.
constexpr float level_unit_of(Family family, int bits) {
  if (family == Family::floats) return bits == 4 ? 0.5F : 32;
  return static_cast<float>(1 << (bits - 4));
}

// The unit of asynchronous copies, and so the alignment of every chunk.
inline constexpr int copy_bytes = 16;

// How a row's values fall on chunks, where each serves a run of steps.
struct Runs {
  explicit constexpr Runs(int run_steps)
      : steps(run_steps),
        // At worst a chunk begins as late in a run as the two sizes' common divisor allows.
        slots(ceil_div(steps - std::gcd(steps, chunk_steps) + chunk_steps, steps)),
        shift(step_bits + static_cast<int>(std::bit_width(steps - 1U))),
        reciprocal(static_cast<uint32_t>(ceil_div<int64_t>(int64_t{1} << shift, steps))) {}

  // step / steps, for a multiplication and a shift.
  constexpr int index(unsigned step) const { return static_cast<int>(uint64_t{step} * reciprocal >> shift); }
  constexpr int first(int chunk) const { return index(chunk * chunk_steps); }
  constexpr int slot(int chunk, int step) const { return index(chunk * chunk_steps + step) - first(chunk); }

  constexpr bool drifts() const { return steps % chunk_steps != 0 && chunk_steps % steps != 0; }

  bool operator==(const Runs&) const = default;

  static constexpr int step_bits = 28;  // enough for any K

  int steps;
  int slots;
  int shift;
  uint32_t reciprocal;
};

// What turns a code into a weight, beyond the chunks.
struct Lookups {
  std::array<float, 256> subscales;  // the value of each byte
  Table table;
  Table levels;  // the table over `level_unit`: below 16, and as close as can be to numbers of both 16-bit types
  float level_unit;
  std::array<float, 3> padding = {};  // so that a column map can follow
};
static_assert(sizeof(Lookups) % copy_bytes == 0);

// How two neighbouring scales of any type become floats. A main loop takes these numbers straight from the kernel's
// parameters, where a test of the type would cost it several instructions and their latency.
struct ScalePair {
  explicit constexpr ScalePair(DType type)
      : scale_bytes(size_of(type)),
        second_word(type == DType::f32 ? 4 : 0),
        first_factor(type == DType::f32 ? 1 : 1 << 16),
        second_mask(type == DType::f32 ? ~0U : ~0U << 16),
        are_f16(type == DType::f16 ? 1 : 0) {}

  bool operator==(const ScalePair&) const = default;

  uint32_t scale_bytes;
  uint32_t second_word;  // its offset from the first's
  uint32_t first_factor;
  uint32_t second_mask;
  uint32_t are_f16;
};

struct Layout {
  explicit Layout(const Format& stored);

  constexpr bool has_lookups() const { return family == Family::table || has_subscales; }

  constexpr bool is_float4() const { return family == Family::floats && code_bits == 4; }

  // Wide codes have fewer kernels. That for offsets also takes their zero points, and all five-bit codes.
  constexpr Family codec_family() const {
    return family == Family::zero_point && (code_bits == 5 || (code_bits > 4 && has_zeros)) ? Family::offset : family;
  }

  constexpr int64_t strip_bytes() const { return int64_t{chunks} * chunk_bytes; }
  constexpr int64_t chunk_offset(int strip, int chunk) const {
    return strip * strip_bytes() + int64_t{chunk} * chunk_bytes;
  }
  constexpr int64_t scale_bounds_offset() const { return strips * strip_bytes(); }
  constexpr int64_t row_scales_offset() const { return scale_bounds_offset() + int64_t{4} * strips * strip_rows; }
  constexpr int64_t lookups_offset() const {
    return row_scales_offset() + (has_row_scales ? int64_t{size_of(scale_type)} * strips * strip_rows : 0);
  }
  constexpr size_t bytes() const { return lookups_offset() + (has_lookups() ? sizeof(Lookups) : 0); }

  constexpr const Runs& runs_of(Plane plane) const { return plane <= offset_plane ? spans : groups; }

  // Positions within a chunk: of a word among the codes, and of a row's scale or zero among theirs.
  static constexpr int word_index(int tile, int step, int lane) {
    return ((tile * 2 + step / 4) * warp_lanes + lane) * 4 + step % 4;
  }
  static constexpr int wide_word_index(int bits, int tile, int word, int lane) {
    const int together = bits == 8 ? 4 : 1;
    return ((tile * 2 * bits + word) / together * warp_lanes + lane) * together + word % together;
  }
  static constexpr int group_index(int slot, int row) {
    return slot * strip_rows + row % tile_rows / 2 * 4 + row / tile_rows * 2 + row % 2;
  }

  // Where in its 16 x 16 operand a nibble of a lane's word belongs.
  static constexpr int nibble_row(int lane, int nibble) { return lane / 4 * 2 + nibble % 2; }
  static constexpr int nibble_column(int lane, int nibble) { return lane % 4 * 2 + nibble / 2 % 2 * 8 + nibble / 4; }
  // For a table, where that nibble lies instead.
  static constexpr int table_nibble(int nibble) { return nibble % 2 * 4 + nibble / 2 % 2 * 2 + nibble / 4; }

  bool operator==(const Layout&) const = default;

  int rows;
  int columns;
  int strips;
  int chunks;
  Runs groups;
  Runs spans;  // of scales and offsets, which with subscales are longer than groups
  ScalePair scale_pair;
  DType scale_type;
  Family family;  // that of the format, but floats for the table of MXFP4 and NVFP4
  bool has_zeros;
  bool float_zeros;
  bool has_subscales;
  bool e4m3_subscales;
  bool scales_divide;
  bool has_row_scales;      // subscales refine one scale for the whole row, which no chunk repeats
  bool rounds_table;        // bf16 cannot hold it
  bool runs_drift;          // chunks differ in the steps at which groups or spans end
  bool has_regular_groups;  // they end after the same even steps in every chunk, and no scale in a chunk divides
  uint8_t code_bits;
  std::array<int, all_planes.size()>
      plane_offsets{};  // absent offsets point at the scales, so that loading them is safe
  int zeros_offset;
  int chunk_bytes = 0;
};

// A packed matrix, as kernels take it.
struct Weights {
  constexpr const std::byte* blob_of(int expert) const { return blob + expert * expert_pitch; }

  const std::byte* blob;
  const int32_t* column_map;  // null if every column is its own input
  Layout layout;
  int64_t expert_pitch = 0;      // the lookups of a stack's experts are all alike
  bool close_scales = false;     // see has_close_scales
  bool unchanged = false;        // by any kernel that may still be running
  const Stamp* stamp = nullptr;  // in the blob; null if that is the library's own
  Stamp wanted_stamp = 0;
  bool remainders = false;  // in place of a table's levels, what rounding takes from them
};

void lay_out(const QuantizedMatrix& stored, BlobWriter& blob, const Threads& threads);
void read_layout(const std::byte* blob, QuantizedMatrix& stored, const Threads& threads);

}  // namespace nybble::impl::cuda
