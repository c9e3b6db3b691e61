#include "cuda/layout.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>

#include "core/riffle.hpp"

namespace nybble::impl::cuda {
namespace {

constexpr int chunk_row_bytes = chunk_columns / 2;
using ChunkRow = std::array<uint8_t, chunk_row_bytes>;

// What two neighbouring rows have in half a chunk: four steps, and so the words of one quad of lanes.
using Quad = std::array<Lanes<uint8_t>, 4>;

int64_t quad_offset(int row, int half) {
  return int64_t{4} * Layout::word_index(row / tile_rows, 4 * half, row % tile_rows / 2 * 4);
}

// After swap_nibbles the first row has the even columns of both, and the second the odd ones. A step of a row is 64
// bits, so the two transposes take the bytes from [odd][step][column / 8][lane] to [lane][step][odd][column / 8].
Quad to_words(const ChunkRow& first, const ChunkRow& second, int half, uint64_t flip) {
  std::array<Lanes<uint64_t>, 4> steps;
  for (int i = 0; i < 2; ++i) {
    steps[i].values = load_unaligned<Lanes<uint64_t>>(first.data(), 2 * half + i).values ^ flip;
    steps[i + 2].values = load_unaligned<Lanes<uint64_t>>(second.data(), 2 * half + i).values ^ flip;
    swap_nibbles(steps[i], steps[i + 2]);
  }
  transpose<2>(steps);
  auto words = std::bit_cast<Quad>(steps);
  transpose<16>(words);
  return words;
}

void from_words(Quad words, int half, uint64_t flip, ChunkRow& first, ChunkRow& second) {
  transpose<4>(words);
  auto steps = std::bit_cast<std::array<Lanes<uint64_t>, 4>>(words);
  transpose<4>(steps);
  for (int i = 0; i < 2; ++i) {
    swap_nibbles(steps[i], steps[i + 2]);
    store_unaligned(first.data(), 2 * half + i, steps[i].values ^ flip);
    store_unaligned(second.data(), 2 * half + i, steps[i + 2].values ^ flip);
  }
}

int64_t bytes_in_chunk(const Format& format, int chunk) {
  return std::min<int64_t>(chunk_row_bytes, format.code_row_bytes() - int64_t{chunk} * chunk_row_bytes);
}

void write_codes(const QuantizedMatrix& stored, int strip, int chunk, uint8_t* out) {
  const Format& format = stored.format;
  const uint64_t flip_all = format.sign_flip() * 0x1111111111111111U;
  const auto codes_of = [&, bytes = bytes_in_chunk(format, chunk)](int64_t row) {
    ChunkRow codes{};
    if (row >= format.n) return codes;
    const uint8_t* from = stored.code_row(row) + int64_t{chunk} * chunk_row_bytes;
    if (bytes == chunk_row_bytes) return load_unaligned<ChunkRow>(from);
    std::copy_n(from, bytes, codes.data());
    return codes;
  };
  for (int row = 0; row < strip_rows; row += 2) {
    const ChunkRow first = codes_of(strip * strip_rows + row);
    const ChunkRow second = codes_of(strip * strip_rows + row + 1);
    for (const int half : {0, 1}) {
      store_unaligned(out + quad_offset(row, half), 0, to_words(first, second, half, flip_all));
    }
  }
}

void read_codes(const uint8_t* in, int strip, int chunk, QuantizedMatrix& stored) {
  const Format& format = stored.format;
  const uint64_t flip_all = format.sign_flip() * 0x1111111111111111U;
  std::array<ChunkRow, strip_rows> rows{};
  for (int row = 0; row < strip_rows; row += 2) {
    for (const int half : {0, 1}) {
      from_words(load_unaligned<Quad>(in + quad_offset(row, half)), half, flip_all, rows[row], rows[row + 1]);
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

// Finite magnitudes are in the order of their bits, and below those of infinity.
template <class Bits>
float largest_scale(const QuantizedMatrix& stored, int64_t row) {
  const Format& format = stored.format;
  if (row >= format.n) return 0;
  const Bits infinity = sizeof(Bits) == 4 ? 0x7f800000 : format.scale_type == DType::f16 ? 0x7c00 : 0x7f80;
  const uint8_t* scales = stored.plane_row(scale_plane, row);
  Bits largest = 0;
  for (int64_t group = 0; group < format.groups; ++group) {
    const Bits magnitude = load_unaligned<Bits>(scales, group) & std::numeric_limits<Bits>::max();
    largest = std::max<Bits>(largest, magnitude < infinity ? magnitude : 0);
  }
  if constexpr (sizeof(Bits) == 4) return std::bit_cast<float>(int32_t{largest});
  return format.scale_type == DType::f16 ? f16_to_float(largest) : bf16_to_float(largest);
}

// Bits is a signed integer as wide as a scale.
template <class Bits>
void lay_out_strip(const QuantizedMatrix& stored, const Layout& layout, int strip, std::byte* blob) {
  const Format format = stored.format;
  const uint8_t* scales = stored.plane_row(scale_plane, 0);
  for (int chunk = 0; chunk < layout.chunks; ++chunk) {
    auto* out = reinterpret_cast<uint8_t*>(blob + layout.chunk_offset(strip, chunk));
    write_codes(stored, strip, chunk, out);
    std::fill(out + chunk_code_bytes, out + layout.chunk_bytes, 0);
    for_each_group(format, layout, strip, chunk, [&](int64_t row, int64_t group, int at) {
      store_unaligned(out + chunk_code_bytes, at, load_unaligned<Bits>(scales, row * format.groups + group));
      if (format.has_zeros) set_nibble(out + layout.zeros_offset, at, stored.zero(row, group));
    });
  }
  for (int64_t row = strip * strip_rows; row < (strip + 1) * strip_rows; ++row) {
    store_unaligned(blob + layout.largest_scales_offset(), row, largest_scale<Bits>(stored, row));
  }
}

}  // namespace

void lay_out(const QuantizedMatrix& stored, std::byte* blob, const Threads& threads) {
  const Layout layout(stored.format);
  const auto write = stored.format.scale_type == DType::f32 ? &lay_out_strip<int32_t> : &lay_out_strip<int16_t>;
  threads.for_each(layout.strips, strip_rows * stored.format.k,
                   [&](int64_t strip) { write(stored, layout, static_cast<int>(strip), blob); });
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
