#include "core/matrix.hpp"

#include <algorithm>
#include <cstring>

#include "core/error.hpp"

namespace nybble::impl {
namespace {

void drop_unused_groups(QuantizedMatrix& matrix) {
  const Format& format = matrix.format;
  std::vector<bool> used(format.groups);
  for (int64_t input = 0; input < format.k; ++input) {
    const int32_t group = matrix.group_index[input];
    require(group >= 0 && group < format.groups, "the group index of input {} is {}; it must be from 0 to {}", input,
            group, format.groups - 1);
    used[group] = true;
  }

  std::vector<int32_t> kept;
  std::vector<int32_t> new_number(format.groups);
  for (int32_t group = 0; group < format.groups; ++group) {
    new_number[group] = static_cast<int32_t>(kept.size());
    if (used[group]) kept.push_back(group);
  }
  if (std::ssize(kept) == format.groups) return;

  QuantizedMatrix result(with_groups(format, kept));
  for (int64_t row = 0; row < format.n; ++row) result.take_groups(row, matrix, kept);
  result.codes = std::move(matrix.codes);
  result.group_index = std::move(matrix.group_index);
  for (int32_t& group : result.group_index) group = new_number[group];
  matrix = std::move(result);
}

void drop_redundant_index(QuantizedMatrix& matrix) {
  std::vector<int32_t>& index = matrix.group_index;
  const int64_t width = std::ranges::count(index, 0);
  if (width % group_granule != 0 && width != matrix.format.k) return;
  for (int64_t input = 0; input < matrix.format.k; ++input) {
    if (index[input] != input / width) return;
  }
  matrix.format.group_size = width;
  index.clear();
}

void clear_spare_nibbles(HostBytes& rows, int64_t nibbles_per_row) {
  if (nibbles_per_row % 2 == 0) return;
  const auto row_bytes = static_cast<size_t>(nibble_bytes(nibbles_per_row));
  for (size_t last = row_bytes - 1; last < rows.size(); last += row_bytes) rows[last] &= 15;
}

}  // namespace

QuantizedMatrix::QuantizedMatrix(const Format& format) : format(format) {
  validate(format);
  codes.resize(format.n * format.code_row_bytes());
  zeros.resize(format.n * format.zero_row_bytes());
  for (const Plane plane : all_planes) planes[plane].resize(format.n * format.shape_of(plane).row_bytes());
}

void QuantizedMatrix::normalize() {
  if (group_index.empty()) {
    const int64_t expected = count_groups(format.k, format.group_size);
    require(format.groups == expected, "there are {} groups, but {} inputs in groups of {} make {}", format.groups,
            format.k, format.group_width(), expected);
  } else {
    drop_unused_groups(*this);
    drop_redundant_index(*this);
  }
  if (format.groups == 1) format.group_size = whole_row;
  format.scale_span = std::min(format.scale_span, format.groups);
  clear_spare_nibbles(codes, format.k);
  clear_spare_nibbles(zeros, format.groups);
}

void QuantizedMatrix::take_groups(int64_t row, const QuantizedMatrix& from, std::span<const int32_t> groups) {
  for (const Plane plane : all_planes) {
    const auto [values, value_bytes, span] = format.shape_of(plane);
    const int64_t from_span = from.format.shape_of(plane).span;
    uint8_t* to_values = plane_row(plane, row);
    const uint8_t* from_values = from.plane_row(plane, row);
    for (int64_t i = 0; i < values; ++i) {
      std::memcpy(to_values + i * value_bytes, from_values + groups[i * span] / from_span * value_bytes, value_bytes);
    }
  }
  for (int64_t i = 0; format.has_zeros && i < format.groups; ++i) {
    set_nibble(zero_row(row), i, get_nibble(from.zero_row(row), groups[i]));
  }
}

void dequantize(const QuantizedMatrix& matrix, const View& weights, const Threads& threads) {
  require_shape("the weights' view", weights, matrix.format.n, matrix.format.k);
  require_writable("the weights' view", weights);
  threads.for_each(matrix.format.n, matrix.format.k, [&](int64_t row) {
    std::byte* out = weights.row(row);
    matrix.for_each_weight(row, [&](int64_t input, Affine affine, float level) {
      store(weights.dtype, out, input, affine.scale * level + affine.offset);
    });
  });
}

}  // namespace nybble::impl
