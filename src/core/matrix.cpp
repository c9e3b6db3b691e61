#include "core/matrix.hpp"

#include <algorithm>
#include <cstring>

#include "core/error.hpp"

namespace nybble::impl {
namespace {

// Rows and columns are counted in 32 bits, with room for padding; their products in 64.
constexpr int64_t max_dimension = int64_t{1} << 30;

void require_dimension(const char* name, int64_t value) {
  require(value >= 1 && value <= max_dimension, "{} is {}; it must be from 1 to 2^30", name, value);
}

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

  Format smaller = format;
  smaller.groups = std::ssize(kept);
  QuantizedMatrix result(smaller);
  for (int64_t row = 0; row < format.n; ++row) {
    for (int64_t group = 0; group < smaller.groups; ++group) result.copy_group(row, group, matrix, kept[group]);
  }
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

void clear_spare_nibbles(std::vector<uint8_t>& rows, int64_t nibbles_per_row) {
  if (nibbles_per_row % 2 == 0) return;
  const auto row_bytes = static_cast<size_t>(nibble_bytes(nibbles_per_row));
  for (size_t last = row_bytes - 1; last < rows.size(); last += row_bytes) rows[last] &= 15;
}

}  // namespace

int64_t count_groups(int64_t k, int64_t group_size) {
  require_dimension("k", k);
  if (group_size == whole_row || group_size >= k) return 1;
  require(group_size > 0 && group_size % group_granule == 0,
          "the group size is {}; it must be a multiple of {} or span the whole row", group_size, group_granule);
  return ceil_div(k, group_size);
}

QuantizedMatrix::QuantizedMatrix(const Format& format) : format(format) {
  require_dimension("n", format.n);
  require_dimension("k", format.k);
  require_dimension("the number of groups", format.groups);
  require(is_kernel_type(format.scale_type), "the scales have dtype {}; use NYBBLE_F16, NYBBLE_BF16 or NYBBLE_F32",
          static_cast<int>(format.scale_type));
  codes.resize(format.n * format.code_row_bytes());
  scales.resize(format.n * format.scale_row_bytes());
  zeros.resize(format.n * format.zero_row_bytes());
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
  clear_spare_nibbles(codes, format.k);
  clear_spare_nibbles(zeros, format.groups);
}

void QuantizedMatrix::copy_group(int64_t row, int64_t group, const QuantizedMatrix& from, int64_t from_group) {
  const int size = size_of(format.scale_type);
  std::memcpy(scale_row(row) + group * size, from.scale_row(row) + from_group * size, size);
  if (format.has_zeros) set_nibble(zero_row(row), group, get_nibble(from.zero_row(row), from_group));
}

QuantizedMatrix matrix_from_arrays(const nybble_arrays& arrays) {
  require(arrays.codes != nullptr, "the codes are null; a matrix needs codes and scales");
  require(arrays.scales != nullptr, "the scales are null; a matrix needs codes and scales");
  const int64_t even_groups = count_groups(arrays.k, arrays.group_size);
  const int64_t groups = arrays.groups == 0 ? even_groups : arrays.groups;
  // Checked before the arrays are read, since a wrong count would be read past their ends.
  require(arrays.group_index != nullptr || groups == even_groups,
          "groups is {}, but without a group index k = {} and group_size = {} make {}", groups, arrays.k,
          arrays.group_size, even_groups);

  QuantizedMatrix matrix({.n = arrays.n,
                          .k = arrays.k,
                          .group_size = arrays.group_size,
                          .groups = groups,
                          .scale_type = static_cast<DType>(arrays.scale_type),
                          .signed_codes = arrays.signed_codes,
                          .has_zeros = arrays.zeros != nullptr});
  std::memcpy(matrix.codes.data(), arrays.codes, matrix.codes.size());
  std::memcpy(matrix.scales.data(), arrays.scales, matrix.scales.size());
  if (arrays.zeros != nullptr) std::memcpy(matrix.zeros.data(), arrays.zeros, matrix.zeros.size());
  if (arrays.group_index != nullptr) {
    matrix.group_index.resize(arrays.k);
    std::memcpy(matrix.group_index.data(), static_cast<const void*>(arrays.group_index), arrays.k * sizeof(int32_t));
  }
  matrix.normalize();
  return matrix;
}

nybble_arrays arrays_of(const QuantizedMatrix& matrix) {
  const Format& format = matrix.format;
  return {.struct_size = sizeof(nybble_arrays),
          .n = format.n,
          .k = format.k,
          .group_size = format.group_size,
          .groups = format.groups,
          .scale_type = static_cast<nybble_dtype>(format.scale_type),
          .signed_codes = format.signed_codes,
          .codes = matrix.codes.data(),
          .scales = matrix.scales.data(),
          .zeros = format.has_zeros ? matrix.zeros.data() : nullptr,
          .group_index = matrix.group_index.empty() ? nullptr : matrix.group_index.data()};
}

void dequantize(const QuantizedMatrix& matrix, const View& weights, const Threads& threads) {
  require_shape("the weights' view", weights, matrix.format.n, matrix.format.k);
  require_writable("the weights' view", weights);
  threads.for_each(matrix.format.n, matrix.format.k, [&](int64_t row) {
    std::byte* out = weights.row(row);
    matrix.for_each_weight(row, [&](int64_t input, float scale, int level) {
      store(weights.dtype, out, input, scale * static_cast<float>(level));
    });
  });
}

}  // namespace nybble::impl
