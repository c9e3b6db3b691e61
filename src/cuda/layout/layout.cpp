#include "cuda/layout/layout.hpp"

#include <algorithm>
#include <array>
#include <cstring>

#include "core/transpose.hpp"
#include "cuda/layout/float4_words.hpp"
#include "cuda/layout/tail.hpp"
#include "cuda/layout/wide_words.hpp"

namespace nybble::impl::cuda {
namespace {

constexpr int chunk_row_bytes = chunk_columns / 2;
using ChunkRow = std::array<uint8_t, chunk_row_bytes>;

// What two neighbouring rows have in half a chunk: four steps, and so the words of one quad of lanes.
using Quad = std::array<Lanes<uint8_t>, 4>;

int64_t quad_offset(int row, int half) {
  return int64_t{4} * Layout::word_index(row / tile_rows, 4 * half, row % tile_rows / 2 * 4);
}

template <uint32_t (*Change)(uint32_t)>
Quad with_each_word(const Quad& quad) {
  auto words = std::bit_cast<std::array<uint32_t, sizeof(Quad) / 4>>(quad);
  for (uint32_t& word : words) word = Change(word);
  return std::bit_cast<Quad>(words);
}

// A step of a row is 64 bits, so the two transposes take the bytes from [row][step][column / 8][lane] to
// [lane][step][row][column / 8]. Unless the codes are a table's, swap_nibbles first gives the first row the even
// columns of both, and the second the odd ones.
Quad to_words(const ChunkRow& first, const ChunkRow& second, int half, const Format& format, Family family) {
  const uint64_t flip = format.sign_flip() * 0x1111111111111111U;
  std::array<Lanes<uint64_t>, 4> steps;
  for (int i = 0; i < 2; ++i) {
    steps[i].values = load_unaligned<Lanes<uint64_t>>(first.data(), 2 * half + i).values ^ flip;
    steps[i + 2].values = load_unaligned<Lanes<uint64_t>>(second.data(), 2 * half + i).values ^ flip;
    if (family != Family::table) swap_nibbles(steps[i], steps[i + 2]);
  }
  transpose<2>(steps);
  auto words = std::bit_cast<Quad>(steps);
  transpose<16>(words);
  return family == Family::floats ? with_each_word<to_float4_word>(words) : words;
}

void from_words(Quad words, int half, const Format& format, Family family, ChunkRow& first, ChunkRow& second) {
  const uint64_t flip = format.sign_flip() * 0x1111111111111111U;
  if (family == Family::floats) words = with_each_word<from_float4_word>(words);
  transpose<4>(words);
  auto steps = std::bit_cast<std::array<Lanes<uint64_t>, 4>>(words);
  transpose<4>(steps);
  for (int i = 0; i < 2; ++i) {
    if (family != Family::table) swap_nibbles(steps[i], steps[i + 2]);
    store_unaligned(first.data(), 2 * half + i, steps[i].values ^ flip);
    store_unaligned(second.data(), 2 * half + i, steps[i + 2].values ^ flip);
  }
}

int64_t bytes_in_chunk(const Format& format, int chunk) {
  return std::min<int64_t>(chunk_row_bytes, format.code_row_bytes() - int64_t{chunk} * chunk_row_bytes);
}

void write_codes(const QuantizedMatrix& stored, Family family, int strip, int chunk, uint8_t* out) {
  const Format& format = stored.format;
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
      store_unaligned(out + quad_offset(row, half), 0, to_words(first, second, half, format, family));
    }
  }
}

void read_codes(const uint8_t* in, Family family, int strip, int chunk, QuantizedMatrix& stored) {
  const Format& format = stored.format;
  std::array<ChunkRow, strip_rows> rows{};
  for (int row = 0; row < strip_rows; row += 2) {
    for (const int half : {0, 1}) {
      from_words(load_unaligned<Quad>(in + quad_offset(row, half)), half, format, family, rows[row], rows[row + 1]);
    }
  }
  for (int row = 0; row < strip_rows && strip * strip_rows + row < format.n; ++row) {
    std::copy_n(rows[row].data(), bytes_in_chunk(format, chunk),
                stored.code_row(strip * strip_rows + row) + int64_t{chunk} * chunk_row_bytes);
  }
}

// Calls visit(row, index in the row, index in the chunk) for the values of a plane. Slots past K repeat a row's last
// value, so that no padding divides by zero.
template <class Visit>
void for_each_value(const Layout& layout, const Runs& runs, int64_t values, int strip, int chunk, Visit visit) {
  const int64_t first_row = int64_t{strip} * strip_rows;
  const int rows = std::min(strip_rows, layout.rows - strip * strip_rows);
  for (int slot = 0; slot < runs.slots; ++slot) {
    const int64_t index = std::min<int64_t>(runs.first(chunk) + slot, values - 1);
#pragma GCC unroll 32
    for (int row = 0; row < strip_rows; ++row) {
      if (row < rows) visit(first_row + row, index, Layout::group_index(slot, row));
    }
  }
}

// Calls copy(value in the matrix, offset in the chunk, bytes) for every value, with the bytes as a constant. All is
// captured by value, or each store of a byte would force it to be loaded again.
template <class Matrix, class Copy>
void for_each_plane_value(Matrix& stored, const Layout& layout, int strip, int chunk, Copy copy) {
  for (const Plane plane : all_planes) {
    const PlaneShape shape = stored.format.shape_of(plane);
    if (shape.values == 0 || (plane == scale_plane && layout.has_row_scales)) continue;
    const auto of_size = [&, offset = layout.plane_offsets[plane]]<int Bytes>(std::integral_constant<int, Bytes>) {
      for_each_value(layout, layout.runs_of(plane), shape.values, strip, chunk,
                     [=, values = stored.planes[plane].data()](int64_t row, int64_t index, int at) {
                       copy(values + (row * shape.values + index) * Bytes, offset + at * Bytes, Bytes);
                     });
    };
    if (shape.value_bytes == 1) of_size(std::integral_constant<int, 1>());
    if (shape.value_bytes == 2) of_size(std::integral_constant<int, 2>());
    if (shape.value_bytes == 4) of_size(std::integral_constant<int, 4>());
  }
}

int zero_bits(const Format& format) { return format.is_wide() ? 8 : 4; }

void write_chunk(const QuantizedMatrix& stored, const Layout& layout, int strip, int chunk, uint8_t* out) {
  if (stored.format.is_wide()) {
    write_wide_words(stored, strip, chunk, out);
  } else {
    write_codes(stored, layout.family, strip, chunk, out);
  }
  std::fill(out + chunk_code_bytes(layout.code_bits), out + layout.chunk_bytes, 0);
  for_each_plane_value(stored, layout, strip, chunk,
                       [out](const uint8_t* from, int to, int bytes) { std::memcpy(out + to, from, bytes); });
  if (!layout.has_zeros) return;
  for_each_value(layout, layout.groups, stored.format.groups, strip, chunk, [&](int64_t row, int64_t group, int at) {
    set_code(out + layout.zeros_offset, at, zero_bits(stored.format), stored.zero(row, group));
  });
}

// Chunks read many rows side by side, which the CPU's prefetcher does not follow. So each asks for its share of the
// next strip.
void write_strip(const QuantizedMatrix& stored, const Layout& layout, int strip, uint8_t* out) {
  const int code_bytes = chunk_code_bytes(layout.code_bits);
  const int64_t next_strip = (strip + 1) * int64_t{strip_rows} * stored.format.code_row_bytes();
  for (int chunk = 0; chunk < layout.chunks; ++chunk) {
    const int64_t share = next_strip + int64_t{chunk} * code_bytes;
    for (int64_t at = share; at < std::min(share + code_bytes, std::ssize(stored.codes)); at += chunk_row_bytes) {
      __builtin_prefetch(&stored.codes[at], 0, 2);
    }
    write_chunk(stored, layout, strip, chunk, out + layout.chunk_offset(0, chunk));
  }
}

void read_chunk(const uint8_t* in, const Layout& layout, int strip, int chunk, QuantizedMatrix& stored) {
  if (stored.format.is_wide()) {
    read_wide_words(in, strip, chunk, stored);
  } else {
    read_codes(in, layout.family, strip, chunk, stored);
  }
  for_each_plane_value(stored, layout, strip, chunk,
                       [in](uint8_t* to, int from, int bytes) { std::memcpy(to, in + from, bytes); });
  if (!layout.has_zeros) return;
  for_each_value(layout, layout.groups, stored.format.groups, strip, chunk, [&](int64_t row, int64_t group, int at) {
    stored.set_zero(row, group, get_code(in + layout.zeros_offset, at, zero_bits(stored.format)));
  });
}

// A value that serves the whole row also serves its padding.
Runs runs_in(const Format& format, const PlaneShape& shape) {
  const int64_t columns =
      shape.values == 1 ? round_up<int64_t>(format.k, chunk_columns) : format.group_size * shape.span;
  return Runs(static_cast<int>(columns / step_columns));
}

bool has_one_scale_a_row(const Format& format) {
  return format.family == Family::table && format.has_subscales() && format.shape_of(scale_plane).values == 1;
}

// The codec for E2M1 has kernels for the forms that files have. Any other is a table like the rest.
Family family_of(const Format& format) {
  const bool has_kernel = format.subscale == Subscale::e4m3 || format.group_size % (2 * step_columns) == 0;
  return has_one_scale_a_row(format) && format.table == e2m1_table && has_kernel ? Family::floats : format.family;
}

}  // namespace

Layout::Layout(const Format& stored)
    : rows(static_cast<int>(stored.n)),
      columns(static_cast<int>(stored.k)),
      strips(ceil_div(rows, strip_rows)),
      chunks(ceil_div(columns, chunk_columns)),
      groups(runs_in(stored, {.values = stored.groups, .value_bytes = 0, .span = 1})),
      spans(runs_in(stored, stored.shape_of(scale_plane))),
      scale_pair(stored.scale_type),
      scale_type(stored.scale_type),
      family(family_of(stored)),
      has_zeros(stored.has_zeros),
      float_zeros(stored.float_zeros),
      has_subscales(stored.has_subscales()),
      e4m3_subscales(stored.subscale == Subscale::e4m3),
      scales_divide(stored.scales_divide),
      has_row_scales(has_one_scale_a_row(stored)),
      rounds_table(
          std::ranges::any_of(stored.table, [](float level) { return bf16_to_float(float_to_bf16(level)) != level; })),
      runs_drift(groups.drifts() || spans.drifts()),
      has_regular_groups(groups.steps % 2 == 0 && !runs_drift && (has_row_scales || !scales_divide)),
      code_bits(static_cast<uint8_t>(stored.code_bits)),
      zeros_offset(chunk_code_bytes(code_bits)) {
  for (const Plane plane : all_planes) {
    const PlaneShape shape = stored.shape_of(plane);
    const bool is_of_offsets = plane == offset_plane || plane == suboffset_plane;
    plane_offsets[plane] = is_of_offsets && shape.values == 0 ? plane_offsets[plane - 1] : zeros_offset;
    if (shape.values == 0 || (plane == scale_plane && has_row_scales)) continue;
    zeros_offset += runs_of(plane).slots * strip_rows * shape.value_bytes;
  }
  chunk_bytes = zeros_offset + (has_zeros ? groups.slots * strip_rows * zero_bits(stored) / 8 : 0);
}

void lay_out(const QuantizedMatrix& stored, BlobWriter& blob, const Threads& threads) {
  const Layout layout(stored.format);
  constexpr int64_t cached_bytes = 512 << 10;  // of a thread's L2
  const int64_t at_once = threads.workers() * ceil_div(cached_bytes, layout.strip_bytes());
  for (int64_t first = 0; first < layout.strips; first += at_once) {
    const int64_t count = std::min(at_once, layout.strips - first);
    auto* out = reinterpret_cast<uint8_t*>(blob.next(count * layout.strip_bytes()));
    threads.for_each(count, strip_rows * stored.format.k, [&](int64_t index) {
      write_strip(stored, layout, static_cast<int>(first + index), out + index * layout.strip_bytes());
    });
  }
  write_tail(stored, layout, blob, threads);
}

void read_layout(const std::byte* blob, QuantizedMatrix& stored, const Threads& threads) {
  const Layout layout(stored.format);
  if (layout.has_row_scales) {
    std::memcpy(stored.planes[scale_plane].data(), blob + layout.row_scales_offset(),
                stored.planes[scale_plane].size());
  }
  threads.for_each(layout.strips, strip_rows * stored.format.k, [&](int64_t index) {
    const auto strip = static_cast<int>(index);
    for (int chunk = 0; chunk < layout.chunks; ++chunk) {
      read_chunk(reinterpret_cast<const uint8_t*>(blob + layout.chunk_offset(strip, chunk)), layout, strip, chunk,
                 stored);
    }
  });
}

}  // namespace nybble::impl::cuda
