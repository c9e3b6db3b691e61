// The packed layout of the CPU and of OpenCL. A tile is 32 rows stored column by column, so that neighbouring lanes own
// neighbouring outputs and nothing is summed across lanes. Rows past N and columns past K are padding.
//
//   codes    [tile][word][row]    32 bits: eight columns, the first in the low nibble
//   groups   [tile]   planes      [value][row]   the scales, and whichever others the matrix has
//                     zeros       [group][16]    bytes of rows r and r + 16, if the matrix has them
//
// Each of the two is read from front to back. Codes and zeros are unsigned here, whatever they were.
//
// With wide codes, eight columns are two words of bytes: the even columns, and then the odd ones, just as a word's low
// and high nibbles are. Runs of those are stored as wide_codes.hpp says. A zero point takes a byte.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/matrix.hpp"

namespace nybble::impl::tiles {

inline constexpr int tile_rows = 32;
inline constexpr int word_columns = 8;
inline constexpr int tile_word_bytes = tile_rows * 4;

// A block is columns that share a scale of x, and lie in one group. It has this many, or half where groups need that.
inline constexpr int max_block_columns = 32;

struct Layout {
  explicit Layout(const Format& stored)
      : code_bits(stored.code_bits),
        zero_bytes(stored.is_wide() ? tile_rows : tile_rows / 2),
        tiles(ceil_div<int64_t>(stored.n, tile_rows)),
        block_columns(stored.groups == 1 || stored.group_size % max_block_columns == 0 ? max_block_columns
                                                                                       : max_block_columns / 2),
        blocks(ceil_div<int64_t>(stored.k, block_columns)),
        group_blocks(stored.groups == 1 ? blocks : stored.group_size / block_columns),
        code_bytes(blocks * block_bytes()) {
    for (const Plane plane : all_planes) {
      plane_offsets[plane] = zeros_offset;
      zeros_offset += tile_rows * stored.shape_of(plane).row_bytes();
    }
    group_bytes = zeros_offset + (stored.has_zeros ? stored.groups * zero_bytes : 0);
  }

  int block_words() const { return block_columns / word_columns; }  // as if its codes were nibbles
  int block_bytes() const { return block_columns * code_bits / 8 * tile_rows; }
  int64_t codes_offset(int64_t tile) const { return tile * code_bytes; }
  int64_t groups_offset(int64_t tile) const { return tiles * code_bytes + tile * group_bytes; }
  size_t bytes() const { return groups_offset(tiles); }

  int code_bits;
  int zero_bytes;  // of a group
  int64_t tiles;
  int block_columns;
  int64_t blocks;
  int64_t group_blocks;
  int64_t code_bytes;  // this and the rest are of one tile
  std::array<int64_t, all_planes.size()> plane_offsets{};
  int64_t zeros_offset = 0;
  int64_t group_bytes = 0;
};

// One row of a blob, value by value.
class Row {
 public:
  Row(const std::byte* blob, const Format& stored, const Layout& layout, int64_t row)
      : format_(stored),
        layout_(layout),
        codes_(reinterpret_cast<const uint8_t*>(blob) + layout.codes_offset(row / tile_rows)),
        groups_(reinterpret_cast<const uint8_t*>(blob) + layout.groups_offset(row / tile_rows)),
        lane_(row % tile_rows) {}

  uint32_t word(int64_t index) const { return load_unaligned<uint32_t>(codes_, index * tile_rows + lane_); }
  // For wide codes: those of a block in the order of their columns, each in the top bits of a byte.
  std::array<uint8_t, max_block_columns> wide_block(int64_t block) const;
  const uint8_t* value(Plane plane, int64_t index) const {
    return groups_ + layout_.plane_offsets[plane] + (index * tile_rows + lane_) * format_.shape_of(plane).value_bytes;
  }
  Affine affine(int64_t group) const {
    return format_.affine(group, [&](Plane plane, int64_t index) { return value(plane, index); });
  }
  int zero(int64_t group) const {
    if (!format_.has_zeros) return format_.middle();
    const int bytes = layout_.zero_bytes;
    return groups_[layout_.zeros_offset + group * bytes + lane_ % bytes] >> lane_ / bytes * 4 &
           (2 * format_.middle() - 1);
  }

 private:
  const Format& format_;
  const Layout& layout_;
  const uint8_t* codes_;
  const uint8_t* groups_;
  int64_t lane_;
};

void lay_out(const QuantizedMatrix& stored, std::byte* blob, const Threads& threads);
void read_layout(const std::byte* blob, QuantizedMatrix& stored, const Threads& threads);

}  // namespace nybble::impl::tiles
