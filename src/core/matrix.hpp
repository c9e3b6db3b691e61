// The one plain layout in which file formats and backends meet.
#pragma once

#include <nybble/matrix.h>

#include <cstdint>
#include <vector>

#include "core/arithmetic.hpp"
#include "core/dtype.hpp"
#include "core/threads.hpp"
#include "core/view.hpp"

namespace nybble::impl {

inline constexpr int64_t whole_row = NYBBLE_WHOLE_ROW;

// Groups are multiples of this, the depth of one tensor-core product.
inline constexpr int64_t group_granule = 16;

// Everything about a matrix but its arrays.
struct Format {
  int64_t n = 0;
  int64_t k = 0;
  int64_t group_size = whole_row;
  int64_t groups = 1;
  DType scale_type = DType::f16;
  bool signed_codes = false;
  bool has_zeros = false;

  // The inputs in each group but the last, for a matrix without a group index.
  constexpr int64_t group_width() const { return group_size == whole_row ? k : group_size; }

  // A two's complement nibble XOR 8 is its value plus 8. Code and zero both move, so their difference stays.
  constexpr int sign_flip() const { return signed_codes ? 8 : 0; }

  constexpr int64_t code_row_bytes() const { return nibble_bytes(k); }
  constexpr int64_t scale_row_bytes() const { return groups * size_of(scale_type); }
  constexpr int64_t zero_row_bytes() const { return has_zeros ? nibble_bytes(groups) : 0; }

  bool operator==(const Format&) const = default;
};

// The groups in a row of k inputs. Refuses a k or a group size that no matrix can have.
int64_t count_groups(int64_t k, int64_t group_size);

// w[n, k] = scale[n, group] * (code[n, k] - zero[n, group]), with inputs in their own order.
// Whoever makes one constructs it from a Format, fills in the arrays, and calls `normalize`.
struct QuantizedMatrix {
  // Checks the format, and allocates its arrays as zeros.
  explicit QuantizedMatrix(const Format& format);

  // Checks the group index, and brings the matrix to the one form that its weights have: no unused group, no index
  // that a group size could replace, a lone group as `whole_row`, and zeros in the spare nibbles.
  void normalize();

  uint8_t* code_row(int64_t row) { return codes.data() + row * format.code_row_bytes(); }
  uint8_t* scale_row(int64_t row) { return scales.data() + row * format.scale_row_bytes(); }
  uint8_t* zero_row(int64_t row) { return zeros.data() + row * format.zero_row_bytes(); }
  const uint8_t* code_row(int64_t row) const { return codes.data() + row * format.code_row_bytes(); }
  const uint8_t* scale_row(int64_t row) const { return scales.data() + row * format.scale_row_bytes(); }
  const uint8_t* zero_row(int64_t row) const { return zeros.data() + row * format.zero_row_bytes(); }

  // Codes and zeros as 0 to 15, whether or not they are stored signed.
  int code(int64_t row, int64_t input) const { return get_nibble(code_row(row), input) ^ format.sign_flip(); }
  int zero(int64_t row, int64_t group) const {
    return format.has_zeros ? get_nibble(zero_row(row), group) ^ format.sign_flip() : 8;
  }
  float scale(int64_t row, int64_t group) const { return load(format.scale_type, scale_row(row), group); }
  int64_t group_of(int64_t input) const {
    return group_index.empty() ? input / format.group_width() : group_index[input];
  }

  // Gives a group of one row the scale and zero of a group in the same row of a matrix with the same types.
  void copy_group(int64_t row, int64_t group, const QuantizedMatrix& from, int64_t from_group);

  // Calls visit(input, scale, code - zero) along a row.
  template <class Visit>
  void for_each_weight(int64_t row, const Visit& visit) const {
    const int64_t run = group_index.empty() ? format.group_width() : 1;
    for (int64_t first = 0; first < format.k; first += run) {
      const int64_t group = group_of(first);
      const float group_scale = scale(row, group);
      const int group_zero = zero(row, group);
      for (int64_t input = first; input < std::min(format.k, first + run); ++input) {
        visit(input, group_scale, code(row, input) - group_zero);
      }
    }
  }

  Format format;
  std::vector<uint8_t> codes;        // [n, k] nibbles
  std::vector<uint8_t> scales;       // [n, groups] of format.scale_type
  std::vector<uint8_t> zeros;        // [n, groups] nibbles, if format.has_zeros
  std::vector<int32_t> group_index;  // [k], or empty if groups are consecutive and even
};

QuantizedMatrix matrix_from_arrays(const nybble_arrays& arrays);
nybble_arrays arrays_of(const QuantizedMatrix& matrix);

void dequantize(const QuantizedMatrix& matrix, const View& weights, const Threads& threads);

}  // namespace nybble::impl
