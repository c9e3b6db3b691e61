#pragma once

#include <nybble/matrix.hpp>

#include <array>
#include <cstddef>
#include <span>

namespace nybble::harness {

// Each array that grows with the rows of a matrix, from its own `wide_arrays()`. One that it lacks is empty.
inline std::array<std::span<const std::byte>, 7> row_arrays(const Arrays& a) {
  const auto rows_of = [&a](const void* data, size_t row_bytes) {
    return std::span(static_cast<const std::byte*>(data), data != nullptr ? a.n * row_bytes : 0);
  };
  const size_t scale_bytes = (a.groups + a.scale_span - 1) / a.scale_span * size_of(a.scale_type);
  return {rows_of(a.codes, (a.k * a.code_bits + 7) / 8),
          rows_of(a.scales, scale_bytes),
          rows_of(a.zeros, (a.groups * a.code_bits + 7) / 8),
          rows_of(a.float_zeros, scale_bytes),
          rows_of(a.offsets, scale_bytes),
          rows_of(a.subscales, a.groups),
          rows_of(a.suboffsets, a.groups)};
}

inline size_t weight_bytes(const QuantizedMatrix& matrix) {
  size_t bytes = 0;
  for (const auto array : row_arrays(matrix.wide_arrays())) bytes += array.size();
  return bytes;
}

}  // namespace nybble::harness
