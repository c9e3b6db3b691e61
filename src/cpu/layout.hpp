// The CPU's packed layout. A tile is 16 rows stored column by column, so that each vector lane owns one output and
// nothing is summed across lanes. Rows past N are padding.
//
//   codes    [pair of columns][row]   the even column in the low nibble
//   scales   [group][row]
//   zeros    [group][row] nibbles     if the matrix has them
//
// Codes and zeros are unsigned here, whatever they were.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/matrix.hpp"

namespace nybble::impl::cpu {

inline constexpr int64_t tile_rows = 16;

struct Layout {
  explicit Layout(const Format& stored)
      : tiles(ceil_div(stored.n, tile_rows)),
        scales_offset(tile_rows * stored.code_row_bytes()),
        zeros_offset(scales_offset + tile_rows * stored.scale_row_bytes()),
        tile_bytes(round_up<int64_t>(zeros_offset + (stored.has_zeros ? stored.groups * tile_rows / 2 : 0), 16)) {}

  size_t bytes() const { return tiles * tile_bytes; }

  int64_t tiles;
  int64_t scales_offset;
  int64_t zeros_offset;
  int64_t tile_bytes;
};

// One tile of a blob.
class Tile {
 public:
  Tile(const std::byte* blob, const Format& stored, int64_t index)
      : format_(stored), layout_(stored), bytes_(reinterpret_cast<const uint8_t*>(blob) + index * layout_.tile_bytes) {}

  const uint8_t* code_pairs(int64_t pair) const { return bytes_ + pair * tile_rows; }
  const uint8_t* scales() const { return bytes_ + layout_.scales_offset; }
  float scale(int64_t group, int64_t row) const { return load(format_.scale_type, scales(), group * tile_rows + row); }
  int zero(int64_t group, int64_t row) const {
    return format_.has_zeros ? get_nibble(bytes_ + layout_.zeros_offset, group * tile_rows + row) : 8;
  }

 private:
  const Format& format_;
  Layout layout_;
  const uint8_t* bytes_;
};

void lay_out(const QuantizedMatrix& stored, std::byte* blob, const Threads& threads);
void read_layout(const std::byte* blob, QuantizedMatrix& stored, const Threads& threads);

}  // namespace nybble::impl::cpu
