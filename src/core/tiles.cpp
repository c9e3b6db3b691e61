#include "core/tiles.hpp"

#include <algorithm>
#include <cstring>

#include "core/transpose.hpp"

namespace nybble::impl::tiles {
namespace {

// From `rows` rows of `bytes` each to [value][tile_rows]. The rest of `to` must be zeros already.
template <class Value>
void interleave(const uint8_t* from, int64_t rows, int64_t bytes, uint8_t* to) {
  constexpr int64_t size = sizeof(Value);
  if (bytes % size == 0) return transpose<Value>(from, bytes / size, rows, bytes / size, to, tile_rows);
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t at = 0; at < bytes; at += size) {
      std::memcpy(to + at * tile_rows + row * size, from + row * bytes + at, std::min(size, bytes - at));
    }
  }
}

void write_codes(const QuantizedMatrix& stored, const Layout& layout, int64_t first_row, int64_t rows, uint8_t* codes) {
  const Format& format = stored.format;
  const int64_t whole_words = rows < tile_rows ? 0 : format.code_row_bytes() / 4;
  std::fill(codes + whole_words * tile_word_bytes, codes + layout.code_bytes, 0);
  interleave<uint32_t>(stored.code_row(first_row), rows, format.code_row_bytes(), codes);
  if (format.signed_codes) std::for_each_n(codes, layout.code_bytes, [](uint8_t& pair) { pair ^= 0x88; });
}

void write_groups(const QuantizedMatrix& stored, const Layout& layout, int64_t first_row, int64_t rows,
                  uint8_t* groups) {
  const Format& format = stored.format;
  std::fill_n(groups, layout.group_bytes, 0);
  for (const Plane plane : all_planes) {
    const PlaneShape shape = format.shape_of(plane);
    const auto move = shape.value_bytes == 1   ? &interleave<uint8_t>
                      : shape.value_bytes == 2 ? &interleave<uint16_t>
                                               : &interleave<uint32_t>;
    move(stored.plane_row(plane, first_row), rows, shape.row_bytes(), groups + layout.plane_offsets[plane]);
  }
  for (int64_t row = 0; format.has_zeros && row < rows; ++row) {
    const uint8_t* from = stored.zero_row(first_row + row);
    uint8_t* to = groups + layout.zeros_offset + row % zero_bytes;
    for (int64_t group = 0, count = format.groups, flip = format.sign_flip(); group < count; ++group) {
      to[group * zero_bytes] |= (get_nibble(from, group) ^ flip) << row / zero_bytes * 4;
    }
  }
}

}  // namespace

void lay_out(const QuantizedMatrix& stored, std::byte* blob, const Threads& threads) {
  const Layout layout(stored.format);
  auto* bytes = reinterpret_cast<uint8_t*>(blob);
  threads.for_each(layout.tiles, tile_rows * stored.format.k, [&](int64_t tile) {
    const int64_t rows = std::min<int64_t>(tile_rows, stored.format.n - tile * tile_rows);
    write_codes(stored, layout, tile * tile_rows, rows, bytes + layout.codes_offset(tile));
    write_groups(stored, layout, tile * tile_rows, rows, bytes + layout.groups_offset(tile));
  });
}

void read_layout(const std::byte* blob, QuantizedMatrix& stored, const Threads& threads) {
  const Format& format = stored.format;
  const Layout layout(format);
  const int64_t code_bytes = format.code_row_bytes();
  const uint32_t flip_all = format.sign_flip() * 0x11111111U;
  threads.for_each(format.n, format.k, [&](int64_t index) {
    const Row row(blob, format, layout, index);
    for (int64_t at = 0; at < code_bytes; at += 4) {
      const uint32_t word = row.word(at / 4) ^ flip_all;
      std::memcpy(stored.code_row(index) + at, &word, std::min<int64_t>(4, code_bytes - at));
    }
    for (const Plane plane : all_planes) {
      const PlaneShape shape = format.shape_of(plane);
      for (int64_t i = 0; i < shape.values; ++i) {
        std::memcpy(stored.plane_row(plane, index) + i * shape.value_bytes, row.value(plane, i), shape.value_bytes);
      }
    }
    for (int64_t group = 0; format.has_zeros && group < format.groups; ++group) {
      set_nibble(stored.zero_row(index), group, row.zero(group) ^ format.sign_flip());
    }
  });
}

}  // namespace nybble::impl::tiles
