#include "cuda/layout.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

namespace nybble::impl::cuda {
namespace {

constexpr int chunk_row_bytes = chunk_columns / 2;
using ChunkRow = std::array<uint8_t, chunk_row_bytes>;

// Swaps the high nibble of each byte of `a` with the low nibble of the same byte of `b`.
void swap_nibbles(uint64_t& a, uint64_t& b) {
  const uint64_t difference = (a >> 4 ^ b) & 0x0f0f0f0f0f0f0f0f;
  a ^= difference << 4;
  b ^= difference;
}

// Calls move(byte of a word, byte of the swapped rows) for one step of a row and the next. After
// swap_nibbles, byte i of the first row holds column 2i of both rows, and byte i of the second holds column 2i + 1.
template <class Byte, class Move>
void for_each_byte(Byte* chunk, int row, int step, std::array<uint64_t, 2>& rows, const Move& move) {
  auto* bytes = reinterpret_cast<uint8_t*>(rows.data());
  for (int lane = 0; lane < 4; ++lane) {
    Byte* word = chunk + ptrdiff_t{4} * Layout::word_index(row / tile_rows, step, row % tile_rows / 2 * 4 + lane);
    for (int i = 0; i < 4; ++i) move(word[i], bytes[lane + 4 * i]);
  }
}

int64_t bytes_in_chunk(const Format& format, int chunk) {
  return std::min<int64_t>(chunk_row_bytes, format.code_row_bytes() - int64_t{chunk} * chunk_row_bytes);
}

void write_codes(const QuantizedMatrix& stored, int strip, int chunk, uint8_t* out) {
  const Format& format = stored.format;
  const uint64_t flip_all = format.sign_flip() * 0x1111111111111111U;
  std::array<ChunkRow, strip_rows> rows{};
  for (int row = 0; row < strip_rows && strip * strip_rows + row < format.n; ++row) {
    std::copy_n(stored.code_row(strip * strip_rows + row) + int64_t{chunk} * chunk_row_bytes,
                bytes_in_chunk(format, chunk), rows[row].data());
  }
  for (int row = 0; row < strip_rows; row += 2) {
    for (int step = 0; step < chunk_steps; ++step) {
      std::array pair{load_unaligned<uint64_t>(rows[row].data(), step) ^ flip_all,
                      load_unaligned<uint64_t>(rows[row + 1].data(), step) ^ flip_all};
      swap_nibbles(pair[0], pair[1]);
      for_each_byte(out, row, step, pair, [](uint8_t& packed, uint8_t plain) { packed = plain; });
    }
  }
}

void read_codes(const uint8_t* in, int strip, int chunk, QuantizedMatrix& stored) {
  const Format& format = stored.format;
  const uint64_t flip_all = format.sign_flip() * 0x1111111111111111U;
  std::array<ChunkRow, strip_rows> rows{};
  for (int row = 0; row < strip_rows; row += 2) {
    for (int step = 0; step < chunk_steps; ++step) {
      std::array<uint64_t, 2> pair{};
      for_each_byte(in, row, step, pair, [](uint8_t packed, uint8_t& plain) { plain = packed; });
      swap_nibbles(pair[0], pair[1]);
      store_unaligned(rows[row].data(), step, pair[0] ^ flip_all);
      store_unaligned(rows[row + 1].data(), step, pair[1] ^ flip_all);
    }
  }
  for (int row = 0; row < strip_rows && strip * strip_rows + row < format.n; ++row) {
    std::copy_n(rows[row].data(), bytes_in_chunk(format, chunk),
                stored.code_row(strip * strip_rows + row) + int64_t{chunk} * chunk_row_bytes);
  }
}

// Calls visit(row, group, its index within the chunk) for the scales of a chunk that are not padding.
template <class Visit>
void for_each_group(const Format& format, const Layout& layout, int strip, int chunk, const Visit& visit) {
  const int64_t first_group = layout.first_group(chunk);
  for (int slot = 0; slot < layout.slots && first_group + slot < format.groups; ++slot) {
    for (int row = 0; row < strip_rows && strip * strip_rows + row < format.n; ++row) {
      visit(strip * strip_rows + row, first_group + slot, Layout::group_index(slot, row));
    }
  }
}

float largest_scale(const QuantizedMatrix& stored, int64_t row) {
  float largest = 0;
  for (int64_t group = 0; row < stored.format.n && group < stored.format.groups; ++group) {
    if (const float scale = stored.affine(row, group).scale; std::isfinite(scale)) {
      largest = std::max(largest, std::abs(scale));
    }
  }
  return largest;
}

}  // namespace

void lay_out(const QuantizedMatrix& stored, std::byte* blob, const Threads& threads) {
  const Format& format = stored.format;
  const Layout layout(format);
  const int64_t scale_size = size_of(format.scale_type);
  threads.for_each(layout.strips, strip_rows * format.k, [&](int64_t index) {
    const auto strip = static_cast<int>(index);
    for (int chunk = 0; chunk < layout.chunks; ++chunk) {
      auto* out = reinterpret_cast<uint8_t*>(blob + layout.chunk_offset(strip, chunk));
      write_codes(stored, strip, chunk, out);
      std::fill(out + chunk_code_bytes, out + layout.chunk_bytes, 0);
      for_each_group(format, layout, strip, chunk, [&](int64_t row, int64_t group, int at) {
        std::memcpy(out + chunk_code_bytes + at * scale_size, stored.plane_row(scale_plane, row) + group * scale_size,
                    scale_size);
        if (format.has_zeros) set_nibble(out + layout.zeros_offset, at, stored.zero(row, group));
      });
    }
    for (int64_t row = index * strip_rows; row < (index + 1) * strip_rows; ++row) {
      store_unaligned(blob + layout.largest_scales_offset(), row, largest_scale(stored, row));
    }
  });
}

void read_layout(const std::byte* blob, QuantizedMatrix& stored, const Threads& threads) {
  const Format& format = stored.format;
  const Layout layout(format);
  const int64_t scale_size = size_of(format.scale_type);
  threads.for_each(layout.strips, strip_rows * format.k, [&](int64_t index) {
    const auto strip = static_cast<int>(index);
    for (int chunk = 0; chunk < layout.chunks; ++chunk) {
      const auto* in = reinterpret_cast<const uint8_t*>(blob + layout.chunk_offset(strip, chunk));
      read_codes(in, strip, chunk, stored);
      for_each_group(format, layout, strip, chunk, [&](int64_t row, int64_t group, int at) {
        std::memcpy(stored.plane_row(scale_plane, row) + group * scale_size, in + chunk_code_bytes + at * scale_size,
                    scale_size);
        if (format.has_zeros) {
          set_nibble(stored.zero_row(row), group, get_nibble(in + layout.zeros_offset, at) ^ format.sign_flip());
        }
      });
    }
  });
}

}  // namespace nybble::impl::cuda
