// The CPU's packed layout. A tile is 16 rows stored column by column, so that each vector lane owns one output and
// nothing is summed across lanes. Rows past N are padding.
//
//   codes    [pair of columns][row]   the even column in the low nibble
//   planes   [value][row]             the scales, and whichever others the matrix has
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
  explicit Layout(const Format& stored) : tiles(ceil_div(stored.n, tile_rows)) {
    int64_t end = tile_rows * stored.code_row_bytes();
    for (const Plane plane : all_planes) {
      plane_offsets[plane] = end;
      end += tile_rows * stored.shape_of(plane).row_bytes();
    }
    zeros_offset = end;
    tile_bytes = round_up<int64_t>(end + (stored.has_zeros ? stored.groups * tile_rows / 2 : 0), 16);
  }

  size_t bytes() const { return tiles * tile_bytes; }

  int64_t tiles;
  std::array<int64_t, all_planes.size()> plane_offsets;
  int64_t zeros_offset;
  int64_t tile_bytes;
};

// One tile of a blob.
class Tile {
 public:
  Tile(const std::byte* blob, const Format& stored, const Layout& layout, int64_t index)
      : format_(stored), layout_(layout), bytes_(reinterpret_cast<const uint8_t*>(blob) + index * layout.tile_bytes) {}

  const uint8_t* code_pairs(int64_t pair) const { return bytes_ + pair * tile_rows; }
  const uint8_t* value(Plane plane, int64_t index, int64_t row) const {
    return bytes_ + layout_.plane_offsets[plane] + (index * tile_rows + row) * format_.shape_of(plane).value_bytes;
  }
  Affine affine(int64_t group, int64_t row) const {
    return format_.affine(group, [&](Plane plane, int64_t index) { return value(plane, index, row); });
  }
  int zero(int64_t group, int64_t row) const {
    return format_.has_zeros ? get_nibble(bytes_ + layout_.zeros_offset, group * tile_rows + row) : 8;
  }

 private:
  const Format& format_;
  const Layout& layout_;
  const uint8_t* bytes_;
};

void lay_out(const QuantizedMatrix& stored, std::byte* blob, const Threads& threads);
void read_layout(const std::byte* blob, QuantizedMatrix& stored, const Threads& threads);

}  // namespace nybble::impl::cpu
