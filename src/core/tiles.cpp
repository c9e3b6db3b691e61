#include "core/tiles.hpp"

#include <algorithm>
#include <cstring>

#include "core/transpose.hpp"
#include "core/wide_codes.hpp"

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

template <int Bits>
void write_wide_codes(const QuantizedMatrix& stored, const Layout& layout, int64_t first_row, int64_t rows,
                      uint8_t* codes) {
  using Run = WideRun<Bits>;
  using Vector = Lanes<uint32_t>::Vector;
  constexpr int64_t piece_columns = 512;
  constexpr int64_t piece_words = piece_columns / 4;
  constexpr int vectors = tile_word_bytes / vector_bytes;
  std::array<std::array<uint8_t, piece_columns>, tile_rows> by_row{};
  Vector by_word[piece_words][vectors];
  const int64_t columns = layout.blocks * layout.block_columns;
  for (int64_t first = 0; first < columns; first += piece_columns) {
    for (int64_t row = 0; row < rows; ++row) {
      stored.read_codes(first_row + row, first, by_row[row]);
      for (size_t i = 0; i < piece_columns / vector_bytes; ++i) {
        const auto bytes = load_unaligned<Lanes<uint8_t>>(by_row[row].data(), i).values;
        store_unaligned(by_row[row].data(), i,
                        __builtin_shufflevector(bytes, bytes, 0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15));
      }
    }
    transpose<uint32_t>(by_row.data(), piece_words, tile_rows, piece_words, by_word, tile_rows);
    for (int64_t word = 0; word < std::min(piece_words, (columns - first) / 4); word += Run::words) {
      for (int v = 0; v < vectors; ++v) {
        Vector bytes[Run::words];
        Vector run[Run::stored_words];
        for (int i = 0; i < Run::words; ++i) bytes[i] = by_word[word + i][v];
        Run::compress(bytes, run);
        for (int i = 0; i < Run::stored_words; ++i) store_unaligned(codes, i * vectors + v, run[i]);
      }
      codes += Run::stored_words * tile_word_bytes;
    }
  }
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
    const int zero_bytes = layout.zero_bytes;
    const int bits = format.code_bits;
    uint8_t* to = groups + layout.zeros_offset + row % zero_bytes;
    for (int64_t group = 0, count = format.groups, flip = format.sign_flip(); group < count; ++group) {
      to[group * zero_bytes] |= (get_code(from, group, bits) ^ flip) << row / zero_bytes * 4;
    }
  }
}

}  // namespace

std::array<uint8_t, max_block_columns> Row::wide_block(int64_t block) const {
  std::array<uint32_t, max_block_columns / 4> bytes{};
  with_wide_bits(layout_.code_bits, [&](auto bits) {
    using Run = WideRun<bits>;
    int64_t next = block * layout_.block_bytes() / tile_word_bytes;
    for (int i = 0; i < layout_.block_columns / 4; i += Run::words) {
      uint32_t run[Run::stored_words];
      for (uint32_t& one : run) one = word(next++);
      Run::expand(run, &bytes[i]);
    }
    for (uint32_t& four : bytes) four &= Run::code_mask;
  });
  std::array<uint8_t, max_block_columns> codes;
  for (int i = 0; i < max_block_columns; ++i)
    codes[i] = static_cast<uint8_t>(bytes[i / 8 * 2 + i % 2] >> i % 8 / 2 * 8);
  return codes;
}

void lay_out(const QuantizedMatrix& stored, std::byte* blob, const Threads& threads) {
  const Layout layout(stored.format);
  auto* bytes = reinterpret_cast<uint8_t*>(blob);
  threads.for_each(layout.tiles, tile_rows * stored.format.k, [&](int64_t tile) {
    const int64_t rows = std::min<int64_t>(tile_rows, stored.format.n - tile * tile_rows);
    uint8_t* codes = bytes + layout.codes_offset(tile);
    if (stored.format.is_wide()) {
      with_wide_bits(layout.code_bits,
                     [&](auto bits) { write_wide_codes<bits>(stored, layout, tile * tile_rows, rows, codes); });
    } else {
      write_codes(stored, layout, tile * tile_rows, rows, codes);
    }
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
    for (int64_t block = 0; format.is_wide() && block < layout.blocks; ++block) {
      auto codes = row.wide_block(block);
      stored.write_codes(index, block * layout.block_columns, std::span(codes).first(layout.block_columns));
    }
    for (int64_t at = 0; !format.is_wide() && at < code_bytes; at += 4) {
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
      stored.set_zero(index, group, row.zero(group));
    }
  });
}

}  // namespace nybble::impl::tiles
