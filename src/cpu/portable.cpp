#include "cpu/portable.hpp"

#include <algorithm>
#include <array>

#include "core/column_map.hpp"
#include "cpu/layout.hpp"

namespace nybble::impl::cpu {
namespace {

// A task multiplies a band of tiles by a batch of tokens, one span of columns at a time, all on its own stack. Every
// output is summed in the same order whatever the band, batch or thread, so its bits depend on none of them.
constexpr int64_t band_tiles = 8;
constexpr int64_t batch_tokens = 16;
constexpr int64_t span_columns = 128;

using Lanes = std::array<float, tile_rows>;
using WeightSpan = std::array<Lanes, span_columns>;
using ActivationSpan = std::array<float, span_columns>;

// Decodes `count` columns, and one more if that is odd.
template <Family family>
void decode_span(const Tile& tile, const Format& format, int64_t first, int64_t count, WeightSpan& weights) {
  for (int64_t at = 0; at < count;) {
    const int64_t group = (first + at) / format.group_width();
    Lanes scales;
    Lanes offsets;
    std::array<int, tile_rows> zeros;
    for (int64_t lane = 0; lane < tile_rows; ++lane) {
      const Affine affine = tile.affine(group, lane);
      scales[lane] = affine.scale;
      offsets[lane] = affine.offset;
      zeros[lane] = tile.zero(group, lane);
    }
    const auto weight = [&](int64_t lane, int code) {
      if (family == Family::table) return scales[lane] * format.table[code];
      if (family == Family::offset) return scales[lane] * static_cast<float>(code) + offsets[lane];
      return scales[lane] * static_cast<float>(code - zeros[lane]);
    };
    for (const int64_t end = std::min(count, (group + 1) * format.group_width() - first); at < end; at += 2) {
      const uint8_t* pairs = tile.code_pairs((first + at) / 2);
#pragma omp simd
      for (int64_t lane = 0; lane < tile_rows; ++lane) {
        weights[at][lane] = weight(lane, pairs[lane] & 15);
        weights[at + 1][lane] = weight(lane, pairs[lane] >> 4);
      }
    }
  }
}

auto span_decoder(Family family) {
  if (family == Family::table) return &decode_span<Family::table>;
  return family == Family::offset ? &decode_span<Family::offset> : &decode_span<Family::zero_point>;
}

void gather_span(const View& x, int64_t token, const int32_t* column_map, int64_t first, int64_t count,
                 ActivationSpan& activations) {
  const std::byte* row = x.row(token);
  for (int64_t at = 0; at < count; ++at) {
    const int64_t input = column_map != nullptr ? column_map[first + at] : first + at;
    activations[at] = input == no_input ? 0 : load(x.dtype, row, input) / sum_unit;
  }
}

// Each span is summed apart, which keeps the rounding error of a long row small.
void accumulate(const WeightSpan& weights, const ActivationSpan& activations, int64_t count, Lanes& totals) {
  Lanes sums{};
  for (int64_t at = 0; at < count; ++at) {
#pragma omp simd
    for (int64_t lane = 0; lane < tile_rows; ++lane) sums[lane] += weights[at][lane] * activations[at];
  }
  for (int64_t lane = 0; lane < tile_rows; ++lane) totals[lane] += sums[lane];
}

void multiply_band(const View& x, const PackedMatrix& w, const Epilogue& epilogue, int64_t first_tile,
                   int64_t first_token) {
  const Format& format = w.descriptor.stored;
  const Layout layout(format);
  const auto decode = span_decoder(format.family);
  const int64_t first_row = first_tile * tile_rows;
  const int64_t rows = std::min(band_tiles * tile_rows, format.n - first_row);
  const int64_t tokens = std::min(batch_tokens, x.rows - first_token);

  std::array<std::array<Lanes, band_tiles>, batch_tokens> totals{};
  std::array<ActivationSpan, batch_tokens> activations;
  WeightSpan weights;
  for (int64_t first = 0; first < format.k; first += span_columns) {
    const int64_t count = std::min(span_columns, format.k - first);
    for (int64_t token = 0; token < tokens; ++token) {
      gather_span(x, first_token + token, w.column_map(), first, count, activations[token]);
    }
    for (int64_t tile = 0; tile < ceil_div(rows, tile_rows); ++tile) {
      decode(Tile(w.blob, format, layout, first_tile + tile), format, first, count, weights);
      for (int64_t token = 0; token < tokens; ++token) {
        accumulate(weights, activations[token], count, totals[token][tile]);
      }
    }
  }
  for (int64_t token = 0; token < tokens; ++token) {
    for (int64_t row = 0; row < rows; ++row) {
      finish(epilogue, first_token + token, first_row + row, totals[token][row / tile_rows][row % tile_rows]);
    }
  }
}

}  // namespace

void portable_matmul(const View& x, const PackedMatrix& w, const Epilogue& epilogue, const Threads& threads) {
  const Format& format = w.descriptor.stored;
  const int64_t bands = ceil_div(Layout(format).tiles, band_tiles);
  const int64_t work_per_band = band_tiles * tile_rows * format.k;
  threads.for_each(bands * ceil_div(x.rows, batch_tokens), work_per_band, [&](int64_t task) {
    multiply_band(x, w, epilogue, task % bands * band_tiles, task / bands * batch_tokens);
  });
}

void portable_dequantize(const PackedMatrix& w, const View& weights, const Threads& threads) {
  const Format& format = w.descriptor.stored;
  const int32_t* column_map = w.column_map();
  const Layout layout(format);
  const auto decode = span_decoder(format.family);
  threads.for_each(layout.tiles, tile_rows * format.k, [&](int64_t tile) {
    WeightSpan decoded;
    for (int64_t first = 0; first < format.k; first += span_columns) {
      const int64_t count = std::min(span_columns, format.k - first);
      decode(Tile(w.blob, format, layout, tile), format, first, count, decoded);
      for (int64_t lane = 0; lane < std::min(tile_rows, format.n - tile * tile_rows); ++lane) {
        std::byte* row = weights.row(tile * tile_rows + lane);
        for (int64_t at = 0; at < count; ++at) {
          const int64_t input = column_map != nullptr ? column_map[first + at] : first + at;
          if (input != no_input) store(weights.dtype, row, input, decoded[at][lane]);
        }
      }
    }
  });
}

}  // namespace nybble::impl::cpu
