#include "core/arrays.hpp"

#include <cstring>

#include "core/error.hpp"

namespace nybble::impl {
namespace {

Family family_of(const nybble_arrays& arrays) {
  const int offsets = (arrays.offsets != nullptr) + (arrays.float_zeros != nullptr);
  const int kinds = offsets + (arrays.zeros != nullptr) + (arrays.table != nullptr);
  require(kinds <= 1, "{} of zeros, float_zeros, offsets and table are given; a matrix has at most one", kinds);
  require(kinds == 0 || !arrays.float_codes, "float codes have no zeros, float_zeros, offsets or table");
  if (arrays.float_codes) return Family::floats;
  return offsets != 0 ? Family::offset : arrays.table != nullptr ? Family::table : Family::zero_point;
}

// All is checked before an array is read, since a wrong count would be read past its end.
Format format_of(const nybble_arrays& arrays) {
  require(arrays.codes != nullptr, "the codes are null; a matrix needs codes and scales");
  require(arrays.scales != nullptr, "the scales are null; a matrix needs codes and scales");
  const int64_t even_groups = count_groups(arrays.k, arrays.group_size);
  const int64_t groups = arrays.groups == 0 ? even_groups : arrays.groups;
  require(arrays.group_index != nullptr || groups == even_groups,
          "groups is {}, but without a group index k = {} and group_size = {} make {}", groups, arrays.k,
          arrays.group_size, even_groups);

  Format format{.n = arrays.n,
                .k = arrays.k,
                .group_size = arrays.group_size,
                .groups = groups,
                .scale_type = static_cast<DType>(arrays.scale_type),
                .signed_codes = arrays.signed_codes,
                .has_zeros = arrays.zeros != nullptr,
                .family = family_of(arrays),
                .float_zeros = arrays.float_zeros != nullptr,
                .subscale = static_cast<Subscale>(arrays.subscale_type),
                .scale_span = arrays.scale_span == whole_row ? groups : arrays.scale_span,
                .scales_divide = arrays.scales_divide,
                .code_bits = arrays.code_bits == 0 ? 4 : arrays.code_bits};
  require((arrays.subscales != nullptr) == format.has_subscales(),
          "only one of subscales and subscale_type is given; a matrix has both or neither");
  require((arrays.suboffsets != nullptr) == (format.has_subscales() && arrays.offsets != nullptr),
          "the suboffsets are {}; a matrix has them exactly if it has subscales and offsets",
          arrays.suboffsets != nullptr ? "given" : "null");
  if (arrays.table != nullptr) format.table = load_unaligned<Table>(arrays.table);
  return format;
}

const uint8_t* data_or_null(const HostBytes& bytes) { return bytes.empty() ? nullptr : bytes.data(); }

}  // namespace

QuantizedMatrix matrix_from_arrays(const nybble_arrays& arrays) {
  QuantizedMatrix matrix(format_of(arrays));
  const int64_t row_bytes = matrix.format.code_row_bytes();
  const int64_t stride = arrays.code_row_stride == NYBBLE_CONTIGUOUS ? row_bytes : arrays.code_row_stride;
  require(stride >= row_bytes && stride <= INT64_MAX / arrays.n,
          "code_row_stride is {}; it must be NYBBLE_CONTIGUOUS, or at least the {} bytes of a row", stride, row_bytes);
  for (int64_t row = 0; row < arrays.n; ++row) {
    std::memcpy(matrix.code_row(row), arrays.codes + row * stride, row_bytes);
  }

  const auto fill = [](auto& to, const void* from) {
    if (!to.empty()) std::memcpy(to.data(), from, std::span(to).size_bytes());
  };
  fill(matrix.zeros, arrays.zeros);
  fill(matrix.planes[scale_plane], arrays.scales);
  fill(matrix.planes[offset_plane], matrix.format.float_zeros ? arrays.float_zeros : arrays.offsets);
  fill(matrix.planes[subscale_plane], arrays.subscales);
  fill(matrix.planes[suboffset_plane], arrays.suboffsets);
  matrix.group_index.resize(arrays.group_index != nullptr ? arrays.k : 0);
  fill(matrix.group_index, arrays.group_index);
  matrix.normalize();
  return matrix;
}

nybble_arrays arrays_of(const QuantizedMatrix& matrix) {
  const Format& format = matrix.format;
  const uint8_t* offsets = data_or_null(matrix.planes[offset_plane]);
  return {.struct_size = sizeof(nybble_arrays),
          .n = format.n,
          .k = format.k,
          .group_size = format.group_size,
          .groups = format.groups,
          .scale_type = static_cast<nybble_dtype>(format.scale_type),
          .signed_codes = format.signed_codes,
          .codes = matrix.codes.data(),
          .scales = matrix.planes[scale_plane].data(),
          .zeros = data_or_null(matrix.zeros),
          .float_zeros = format.float_zeros ? offsets : nullptr,
          .offsets = format.float_zeros ? nullptr : offsets,
          .table = format.family == Family::table ? format.table.data() : nullptr,
          .group_index = matrix.group_index.empty() ? nullptr : matrix.group_index.data(),
          .code_row_stride = NYBBLE_CONTIGUOUS,
          .subscale_type = static_cast<nybble_subscale_type>(format.subscale),
          .subscales = data_or_null(matrix.planes[subscale_plane]),
          .suboffsets = data_or_null(matrix.planes[suboffset_plane]),
          .scale_span = format.scale_span,
          .scales_divide = format.scales_divide,
          .unused = {},
          .code_bits = format.code_bits,
          .float_codes = format.family == Family::floats};
}

}  // namespace nybble::impl
