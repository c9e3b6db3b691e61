#include "core/slice.hpp"

#include <algorithm>

#include "core/error.hpp"

namespace nybble::impl {
namespace {

void require_range(const char* dimension, int64_t begin, int64_t end, int64_t size) {
  require(begin >= 0 && begin < end && end <= size,
          "the slice of {} runs from {} to {}; it must lie within 0 to {} and not be empty", dimension, begin, end,
          size);
}

// The narrowest format that holds every part exactly.
Format joined_format(std::span<const QuantizedMatrix* const> parts) {
  Format joined = parts[0]->format;
  for (size_t i = 1; i < parts.size(); ++i) {
    const Format& format = parts[i]->format;
    require(format.k == joined.k, "part {} has {} inputs and part 0 has {}; joined layers must have the same inputs", i,
            format.k, joined.k);
    require(parts[i]->group_index == parts[0]->group_index,
            "parts 0 and {} have different group indices (act-order); joined layers must group their inputs alike", i);
    require(!parts[0]->group_index.empty() || format.group_size == joined.group_size,
            "part {} has groups of {} and part 0 of {}; joined layers must group their inputs alike", i,
            format.group_width(), joined.group_width());
    joined.n += format.n;
    if (format.scale_type != joined.scale_type) joined.scale_type = DType::f32;
    joined.signed_codes = joined.signed_codes && format.signed_codes;
    joined.has_zeros = joined.has_zeros || format.has_zeros;
  }
  return joined;
}

void copy_row(const QuantizedMatrix& from, int64_t from_row, QuantizedMatrix& to, int64_t to_row) {
  const Format& format = to.format;
  const int flip_both = (from.format.sign_flip() ^ format.sign_flip()) * 0x11;
  std::transform(from.code_row(from_row), from.code_row(from_row + 1), to.code_row(to_row),
                 [=](uint8_t pair) { return static_cast<uint8_t>(pair ^ flip_both); });
  for (int64_t group = 0; group < format.groups; ++group) {
    store(format.scale_type, to.scale_row(to_row), group, from.scale(from_row, group));
    if (format.has_zeros) set_nibble(to.zero_row(to_row), group, from.zero(from_row, group) ^ format.sign_flip());
  }
}

}  // namespace

QuantizedMatrix slice_n(const QuantizedMatrix& matrix, int64_t begin, int64_t end) {
  require_range("N", begin, end, matrix.format.n);
  Format format = matrix.format;
  format.n = end - begin;
  QuantizedMatrix slice(format);
  for (int64_t row = begin; row < end; ++row) copy_row(matrix, row, slice, row - begin);
  slice.group_index = matrix.group_index;
  return slice;
}

// Any slice can be told by a group index. Normalizing then drops the groups outside it, and the index if it can.
QuantizedMatrix slice_k(const QuantizedMatrix& matrix, int64_t begin, int64_t end) {
  require_range("K", begin, end, matrix.format.k);
  Format format = matrix.format;
  format.k = end - begin;
  QuantizedMatrix slice(format);
  slice.scales = matrix.scales;
  slice.zeros = matrix.zeros;
  for (int64_t input = begin; input < end; ++input) {
    slice.group_index.push_back(static_cast<int32_t>(matrix.group_of(input)));
  }
  for (int64_t row = 0; row < format.n; ++row) {
    const uint8_t* from = matrix.code_row(row);
    uint8_t* to = slice.code_row(row);
    if (begin % 2 == 0) {
      std::copy_n(from + begin / 2, format.code_row_bytes(), to);
    } else {
      for (int64_t input = 0; input < format.k; ++input) set_nibble(to, input, get_nibble(from, begin + input));
    }
  }
  slice.normalize();
  return slice;
}

QuantizedMatrix join(std::span<const QuantizedMatrix* const> parts) {
  require(!parts.empty(), "there are no parts to join; at least one is needed");
  QuantizedMatrix joined(joined_format(parts));
  int64_t next_row = 0;
  for (const QuantizedMatrix* part : parts) {
    for (int64_t row = 0; row < part->format.n; ++row) copy_row(*part, row, joined, next_row++);
  }
  joined.group_index = parts[0]->group_index;
  joined.normalize();
  return joined;
}

}  // namespace nybble::impl
