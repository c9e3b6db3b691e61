#include "cpu/layout.hpp"

#include <algorithm>
#include <cstring>

#include "core/riffle.hpp"

namespace nybble::impl::cpu {
namespace {

// From `rows` dense rows of `count` values to [count][tile_rows].
template <class Value>
void interleave(const uint8_t* from, int64_t rows, int64_t count, uint8_t* to) {
  if (rows < tile_rows) std::fill_n(to, count * tile_rows * sizeof(Value), 0);
  transpose<Value>(from, count, rows, count, to, tile_rows);
}

void lay_out_tile(const QuantizedMatrix& stored, const Layout& layout, int64_t first_row, uint8_t* tile) {
  const Format& format = stored.format;
  const int64_t rows = std::min(tile_rows, format.n - first_row);
  interleave<uint8_t>(stored.code_row(first_row), rows, format.code_row_bytes(), tile);
  if (format.signed_codes) {
    std::for_each_n(tile, tile_rows * format.code_row_bytes(), [](uint8_t& pair) { pair ^= 0x88; });
  }

  for (const Plane plane : all_planes) {
    const PlaneShape shape = format.shape_of(plane);
    const auto move = shape.value_bytes == 1   ? &interleave<uint8_t>
                      : shape.value_bytes == 2 ? &interleave<uint16_t>
                                               : &interleave<uint32_t>;
    move(stored.plane_row(plane, first_row), rows, shape.values, tile + layout.plane_offsets[plane]);
  }

  std::fill(tile + layout.zeros_offset, tile + layout.tile_bytes, 0);
  for (int64_t group = 0; format.has_zeros && group < format.groups; ++group) {
    uint64_t zeros = 0;
    for (int64_t lane = 0; lane < rows; ++lane) {
      zeros |= static_cast<uint64_t>(stored.zero(first_row + lane, group)) << 4 * lane;
    }
    store_unaligned(tile + layout.zeros_offset, group, zeros);
  }
}

}  // namespace

void lay_out(const QuantizedMatrix& stored, std::byte* blob, const Threads& threads) {
  const Layout layout(stored.format);
  threads.for_each(layout.tiles, tile_rows * stored.format.k, [&](int64_t index) {
    lay_out_tile(stored, layout, index * tile_rows, reinterpret_cast<uint8_t*>(blob) + index * layout.tile_bytes);
  });
}

void read_layout(const std::byte* blob, QuantizedMatrix& stored, const Threads& threads) {
  const Format& format = stored.format;
  const Layout layout(format);
  const int64_t pairs = format.code_row_bytes();
  const int flip_both = format.sign_flip() * 0x11;
  threads.for_each(format.n, format.k, [&](int64_t row) {
    const Tile tile(blob, format, layout, row / tile_rows);
    const int64_t lane = row % tile_rows;
    uint8_t* codes = stored.code_row(row);
    for (int64_t pair = 0; pair < pairs; ++pair) codes[pair] = tile.code_pairs(pair)[lane] ^ flip_both;
    for (const Plane plane : all_planes) {
      const PlaneShape shape = format.shape_of(plane);
      for (int64_t i = 0; i < shape.values; ++i) {
        std::memcpy(stored.plane_row(plane, row) + i * shape.value_bytes, tile.value(plane, i, lane),
                    shape.value_bytes);
      }
    }
    for (int64_t group = 0; format.has_zeros && group < format.groups; ++group) {
      set_nibble(stored.zero_row(row), group, tile.zero(group, lane) ^ format.sign_flip());
    }
  });
}

}  // namespace nybble::impl::cpu
