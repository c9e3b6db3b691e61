#include "core/slice.hpp"

#include <algorithm>
#include <tuple>

#include "core/column_map.hpp"
#include "core/error.hpp"

namespace nybble::impl {
namespace {

void require_range(const char* dimension, int64_t begin, int64_t end, int64_t size) {
  require(begin >= 0 && begin < end && end <= size,
          "the slice of {} runs from {} to {}; it must lie within 0 to {} and not be empty", dimension, begin, end,
          size);
}

bool same_planes(const Format& a, const Format& b) {
  const auto planes = [](const Format& f) {
    return std::tuple(f.scale_type, f.float_zeros, f.subscale, f.scale_span, f.scales_divide);
  };
  return planes(a) == planes(b);
}

// Every scale and offset is defined as an f32, so this form holds any.
void multiply_out(Format& format) {
  format.scale_type = DType::f32;
  format.float_zeros = false;
  format.subscale = Subscale::none;
  format.scale_span = 1;
  format.scales_divide = false;
}

void widen_to_hold(Format& format, const Format& other) {
  if (!same_planes(other, format)) multiply_out(format);
  format.signed_codes = format.signed_codes && other.signed_codes;
  format.has_zeros = format.has_zeros || other.has_zeros;
}

// The narrowest format that holds every part exactly.
Format joined_format(std::span<const QuantizedMatrix* const> parts) {
  Format joined = parts[0]->format;
  for (size_t i = 1; i < parts.size(); ++i) {
    const Format& format = parts[i]->format;
    require(format.k == joined.k, "part {} has {} inputs and part 0 has {}; joined layers must have the same inputs", i,
            format.k, joined.k);
    require(format.family == joined.family, "part {} has {} and part 0 has {}; joined layers must be of one kind", i,
            name_of(format.family), name_of(joined.family));
    require(format.code_bits == joined.code_bits,
            "part {} has {} bits and part 0 has {}; joined layers must have one width", i, format.code_bits,
            joined.code_bits);
    require(format.table == joined.table, "parts 0 and {} have different tables; joined layers must share one", i);
    require(parts[i]->group_index == parts[0]->group_index,
            "parts 0 and {} have different group indices (act-order); joined layers must group their inputs alike", i);
    require(!parts[0]->group_index.empty() || format.group_size == joined.group_size,
            "part {} has groups of {} and part 0 of {}; joined layers must group their inputs alike", i,
            format.group_width(), joined.group_width());
    joined.n += format.n;
    widen_to_hold(joined, format);
  }
  return joined;
}

void copy_row(const QuantizedMatrix& from, int64_t from_row, QuantizedMatrix& to, int64_t to_row) {
  const Format& format = to.format;
  if (from.format.signed_codes == format.signed_codes) {
    std::copy(from.code_row(from_row), from.code_row(from_row + 1), to.code_row(to_row));
  } else if (!format.is_wide()) {
    std::transform(from.code_row(from_row), from.code_row(from_row + 1), to.code_row(to_row),
                   [](uint8_t pair) { return static_cast<uint8_t>(pair ^ 0x88); });
  } else {
    std::vector<uint8_t> bytes(format.k);
    from.read_codes(from_row, 0, bytes);
    to.write_codes(to_row, 0, bytes);
  }
  for (int64_t group = 0; format.has_zeros && group < format.groups; ++group) {
    to.set_zero(to_row, group, from.zero(from_row, group));
  }
  if (same_planes(from.format, format)) {
    for (const Plane plane : all_planes) {
      std::copy(from.plane_row(plane, from_row), from.plane_row(plane, from_row + 1), to.plane_row(plane, to_row));
    }
    return;
  }
  for (int64_t group = 0; group < format.groups; ++group) {
    const Affine affine = from.affine(from_row, group);
    store_unaligned(to.plane_row(scale_plane, to_row), group, affine.scale);
    if (format.family == Family::offset) store_unaligned(to.plane_row(offset_plane, to_row), group, affine.offset);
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
  slice.planes = matrix.planes;
  slice.zeros = matrix.zeros;
  for (int64_t input = begin; input < end; ++input) {
    slice.group_index.push_back(static_cast<int32_t>(matrix.group_of(input)));
  }
  for (int64_t row = 0; row < format.n; ++row) {
    const uint8_t* from = matrix.code_row(row);
    uint8_t* to = slice.code_row(row);
    if (const int bits = format.code_bits; begin * bits % 8 == 0) {
      std::copy_n(from + begin * bits / 8, format.code_row_bytes(), to);
    } else {
      for (int64_t input = 0; input < format.k; ++input) set_code(to, input, bits, get_code(from, begin + input, bits));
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

Format stacked_format(std::span<const QuantizedMatrix* const> experts) {
  Format common = experts[0]->format;
  const bool mapped = needs_column_map(experts);
  for (size_t i = 1; i < experts.size(); ++i) {
    const Format& format = experts[i]->format;
    require(format.n == common.n && format.k == common.k,
            "expert {} is {} x {} and expert 0 is {} x {}; a stack has one shape", i, format.n, format.k, common.n,
            common.k);
    require(format.family == common.family, "expert {} has {} and expert 0 has {}; a stack is of one kind", i,
            name_of(format.family), name_of(common.family));
    require(format.code_bits == common.code_bits, "expert {} has {} bits and expert 0 has {}; a stack has one width", i,
            format.code_bits, common.code_bits);
    require(format.table == common.table, "experts 0 and {} have different tables; a stack has one", i);
    require(mapped || format.group_size == common.group_size,
            "expert {} has groups of {} and expert 0 of {}; a stack has one size", i, format.group_width(),
            common.group_width());
    common.groups = std::max(common.groups, format.groups);
    widen_to_hold(common, format);
  }
  return common;
}

std::optional<QuantizedMatrix> widen(const QuantizedMatrix& matrix, Format format, const Threads& threads) {
  format.group_size = matrix.format.group_size;
  format.groups = matrix.format.groups;
  if (format == matrix.format) return std::nullopt;
  QuantizedMatrix result(format);
  threads.for_each(format.n, format.k / 16, [&](int64_t row) { copy_row(matrix, row, result, row); });
  result.group_index = matrix.group_index;
  return result;
}

QuantizedMatrix transpose_rows(const QuantizedMatrix& matrix, int64_t width, const Threads& threads) {
  QuantizedMatrix result(matrix.format);
  const int64_t height = matrix.format.n / width;
  threads.for_each(matrix.format.n, matrix.format.k / 16,
                   [&](int64_t row) { copy_row(matrix, row, result, row % width * height + row / width); });
  result.group_index = matrix.group_index;
  return result;
}

}  // namespace nybble::impl
