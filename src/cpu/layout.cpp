#include "cpu/layout.hpp"

#include <algorithm>
#include <cstring>

namespace nybble::impl::cpu {

void lay_out(const QuantizedMatrix& stored, std::byte* blob, const Threads& threads) {
  const Format& format = stored.format;
  const Layout layout(format);
  const int64_t pairs = format.code_row_bytes();
  const int64_t scale_size = size_of(format.scale_type);
  const int flip_both = format.sign_flip() * 0x11;
  threads.for_each(layout.tiles, tile_rows * format.k, [&](int64_t index) {
    uint8_t* tile = reinterpret_cast<uint8_t*>(blob) + index * layout.tile_bytes;
    std::memset(tile, 0, layout.tile_bytes);
    for (int64_t lane = 0; lane < std::min(tile_rows, format.n - index * tile_rows); ++lane) {
      const int64_t row = index * tile_rows + lane;
      const uint8_t* codes = stored.code_row(row);
      for (int64_t pair = 0; pair < pairs; ++pair) tile[pair * tile_rows + lane] = codes[pair] ^ flip_both;
      for (int64_t group = 0; group < format.groups; ++group) {
        const int64_t slot = group * tile_rows + lane;
        std::memcpy(tile + layout.scales_offset + slot * scale_size, stored.scale_row(row) + group * scale_size,
                    scale_size);
        if (format.has_zeros) set_nibble(tile + layout.zeros_offset, slot, stored.zero(row, group));
      }
    }
  });
}

void read_layout(const std::byte* blob, QuantizedMatrix& stored, const Threads& threads) {
  const Format& format = stored.format;
  const int64_t pairs = format.code_row_bytes();
  const int64_t scale_size = size_of(format.scale_type);
  const int flip_both = format.sign_flip() * 0x11;
  threads.for_each(format.n, format.k, [&](int64_t row) {
    const Tile tile(blob, format, row / tile_rows);
    const int64_t lane = row % tile_rows;
    uint8_t* codes = stored.code_row(row);
    for (int64_t pair = 0; pair < pairs; ++pair) codes[pair] = tile.code_pairs(pair)[lane] ^ flip_both;
    for (int64_t group = 0; group < format.groups; ++group) {
      std::memcpy(stored.scale_row(row) + group * scale_size, tile.scales() + (group * tile_rows + lane) * scale_size,
                  scale_size);
      if (format.has_zeros) set_nibble(stored.zero_row(row), group, tile.zero(group, lane) ^ format.sign_flip());
    }
  });
}

}  // namespace nybble::impl::cpu
