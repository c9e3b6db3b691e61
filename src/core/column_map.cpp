#include "core/column_map.hpp"

#include <algorithm>
#include <array>
#include <numeric>

#include "core/error.hpp"
#include "core/transpose.hpp"

namespace nybble::impl {
namespace {

std::vector<int64_t> group_widths(const QuantizedMatrix& matrix) {
  std::vector<int64_t> widths(matrix.format.groups);
  for (int64_t input = 0; input < matrix.format.k; ++input) ++widths[matrix.group_of(input)];
  return widths;
}

// For each piece, its group. Empty pieces of the last make up `least`.
std::vector<int32_t> pieces_of(const std::vector<int64_t>& widths, int64_t piece_width, size_t least = 0) {
  std::vector<int32_t> pieces;
  int32_t group = 0;
  for (const int64_t width : widths) pieces.insert(pieces.end(), ceil_div(width, piece_width), group++);
  pieces.resize(std::max(least, pieces.size()), group - 1);
  return pieces;
}

// For each group, its first piece.
std::vector<int32_t> first_pieces(const std::vector<int32_t>& pieces, int64_t groups) {
  std::vector<int32_t> first(groups);
  for (auto piece = static_cast<int32_t>(pieces.size()); piece-- > 0;) first[pieces[piece]] = piece;
  return first;
}

void reorder_wide_row(const QuantizedMatrix& matrix, const ColumnMap& map, int64_t row, QuantizedMatrix& stored) {
  std::vector<uint8_t> from(matrix.format.k);
  std::vector<uint8_t> to(stored.format.k);
  matrix.read_codes(row, 0, from);
  std::ranges::transform(map.inputs, to.begin(), [&](int32_t input) { return input != no_input ? from[input] : 0; });
  stored.write_codes(row, 0, to);
  stored.take_groups(row, 1, matrix, map.groups);
}

}  // namespace

bool needs_column_map(std::span<const QuantizedMatrix* const> matrices) {
  return std::ranges::any_of(matrices, [](const QuantizedMatrix* one) { return !one->group_index.empty(); });
}

// Narrow pieces repeat scales and wide ones add padding: take the width that stores the fewest bytes.
Format stored_format(std::span<const QuantizedMatrix* const> matrices, const Format& common) {
  if (!needs_column_map(matrices)) return common;
  std::vector<std::vector<int64_t>> widths;
  int64_t widest = 0;
  for (const QuantizedMatrix* matrix : matrices) {
    widest = std::max(widest, std::ranges::max(widths.emplace_back(group_widths(*matrix))));
  }
  const auto cut_into = [&](int64_t piece_width) {
    size_t most = 0;
    for (const auto& own : widths) most = std::max(most, pieces_of(own, piece_width).size());
    Format format = common;
    int64_t span = 0;
    for (const auto& own : widths) {
      format = with_groups(common, pieces_of(own, piece_width, most));
      if (format.scale_span != format.groups) span = std::gcd(span, format.scale_span);
    }
    if (span != 0) format.scale_span = span;
    format.group_size = piece_width;
    format.k = format.groups * piece_width;
    return format;
  };
  const std::array candidates{cut_into(128), cut_into(64), cut_into(32), cut_into(common.granule()),
                              cut_into(round_up(widest, common.granule()))};
  return std::ranges::min(candidates, {}, &Format::row_bytes);
}

ColumnMap map_columns(const QuantizedMatrix& matrix, const Format& stored) {
  ColumnMap map{std::vector<int32_t>(stored.k, no_input),
                pieces_of(group_widths(matrix), stored.group_size, stored.groups)};
  std::vector<int64_t> next_column;
  for (const int32_t piece : first_pieces(map.groups, matrix.format.groups)) {
    next_column.push_back(piece * stored.group_size);
  }
  for (int32_t input = 0; input < matrix.format.k; ++input) {
    map.inputs[next_column[matrix.group_of(input)]++] = input;
  }
  return map;
}

QuantizedMatrix to_stored_order(const QuantizedMatrix& matrix, const Format& stored, const ColumnMap& map,
                                const Threads& threads) {
  QuantizedMatrix result(stored);
  if (stored.is_wide()) {
    threads.for_each(stored.n, stored.k, [&](int64_t row) { reorder_wide_row(matrix, map, row, result); });
    return result;
  }
  // A block of rows is transposed, so that one cache line holds an input's codes in all of them.
  using Column = std::array<Lanes<uint16_t>, 4>;
  constexpr int64_t block_rows = sizeof(Column);
  const int64_t from_pairs = matrix.format.code_row_bytes();
  const int64_t to_pairs = stored.code_row_bytes();
  threads.for_each(ceil_div(stored.n, block_rows), block_rows * stored.k, [&](int64_t index) {
    const int64_t first = index * block_rows;
    const int64_t rows = std::min(block_rows, stored.n - first);
    std::vector<Column> from(from_pairs);
    std::vector<Column> to(to_pairs);
    const auto codes = [&from](int32_t input) {
      Column column{};
      if (input != no_input) column = from[input >> 1];
      for (auto& lanes : column) lanes.values = lanes.values >> (input & 1) * 4 & 0x0f0f;
      return column;
    };
    transpose<uint8_t>(matrix.code_row(first), from_pairs, rows, from_pairs, from.data(), block_rows);
    for (int64_t pair = 0; pair < to_pairs; ++pair) {
      const Column low = codes(map.inputs[2 * pair]);
      const Column high = codes(map.inputs[2 * pair + 1]);
      for (size_t i = 0; i < low.size(); ++i) to[pair][i].values = low[i].values | high[i].values << 4;
    }
    transpose<uint8_t>(to.data(), block_rows, to_pairs, rows, result.code_row(first), to_pairs);
    result.take_groups(first, rows, matrix, map.groups);
  });
  return result;
}

QuantizedMatrix to_input_order(const QuantizedMatrix& stored, const Format& original, const ColumnMap& map,
                               const Threads& threads) {
  // The map comes out of a blob, which the caller may have attached with the wrong descriptor.
  const auto within = [](const std::vector<int32_t>& values, int64_t first, int64_t end) {
    return std::ranges::all_of(values, [=](int32_t value) { return value >= first && value < end; });
  };
  require(within(map.inputs, no_input, original.k) && within(map.groups, 0, original.groups),
          "the blob's column map is damaged; a blob must be attached whole, with its own descriptor");

  QuantizedMatrix result(original);
  result.group_index.resize(original.k);
  for (int64_t column = 0; column < stored.format.k; ++column) {
    if (map.inputs[column] != no_input) result.group_index[map.inputs[column]] = map.groups[stored.group_of(column)];
  }
  const std::vector<int32_t> pieces = first_pieces(map.groups, original.groups);
  threads.for_each(original.n, stored.format.k, [&](int64_t row) {
    const uint8_t* from = stored.code_row(row);
    uint8_t* to = result.code_row(row);
    const int bits = original.code_bits;
    for (int64_t column = 0; column < stored.format.k; ++column) {
      if (map.inputs[column] != no_input) set_code(to, map.inputs[column], bits, get_code(from, column, bits));
    }
    result.take_groups(row, 1, stored, pieces);
  });
  return result;
}

}  // namespace nybble::impl
