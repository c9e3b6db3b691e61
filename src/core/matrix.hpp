// The one plain layout in which file formats and backends meet.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "core/format.hpp"
#include "core/host_memory.hpp"
#include "core/threads.hpp"
#include "core/view.hpp"

namespace nybble::impl {

// Dense row-major arrays, with inputs in their own order.
// Whoever makes one constructs it from a Format, fills in the arrays, and calls `normalize`.
struct QuantizedMatrix {
  // Checks the format, and allocates its arrays as zeros.
  explicit QuantizedMatrix(const Format& format);

  // Checks the group index, and brings the matrix to the one form that its weights have: no unused group, no index
  // that a group size could replace, a lone group as `whole_row`, no span past the row, and zeros in the spare bits.
  void normalize();

  uint8_t* code_row(int64_t row) { return codes.data() + row * format.code_row_bytes(); }
  uint8_t* zero_row(int64_t row) { return zeros.data() + row * format.zero_row_bytes(); }
  uint8_t* plane_row(Plane plane, int64_t row) {
    return planes[plane].data() + row * format.shape_of(plane).row_bytes();
  }
  const uint8_t* code_row(int64_t row) const { return codes.data() + row * format.code_row_bytes(); }
  const uint8_t* zero_row(int64_t row) const { return zeros.data() + row * format.zero_row_bytes(); }
  const uint8_t* plane_row(Plane plane, int64_t row) const {
    return planes[plane].data() + row * format.shape_of(plane).row_bytes();
  }

  // Codes and zeros count from 0 here, whether or not they are stored signed.
  int code(int64_t row, int64_t input) const {
    return get_code(code_row(row), input, format.code_bits) ^ format.sign_flip();
  }
  int zero(int64_t row, int64_t group) const {
    return format.has_zeros ? get_code(zero_row(row), group, format.code_bits) ^ format.sign_flip() : format.middle();
  }
  void set_zero(int64_t row, int64_t group, int zero) {
    set_code(zero_row(row), group, format.code_bits, zero ^ format.sign_flip());
  }

  // The same for many codes, each in the top bits of a byte. `first` is a multiple of 8. Those past K read as 0, and
  // are not written. Writing uses up the bytes.
  void read_codes(int64_t row, int64_t first, std::span<uint8_t> bytes) const;
  void write_codes(int64_t row, int64_t first, std::span<uint8_t> bytes);

  Affine affine(int64_t row, int64_t group) const {
    return format.affine(group, [&](Plane plane, int64_t index) {
      return plane_row(plane, row) + index * format.shape_of(plane).value_bytes;
    });
  }
  int64_t group_of(int64_t input) const {
    return group_index.empty() ? input / format.group_width() : group_index[input];
  }

  // Gives group i of these rows all that `from` has for groups[i]. The formats differ only in their grouping.
  void take_groups(int64_t first_row, int64_t rows, const QuantizedMatrix& from, std::span<const int32_t> groups);

  // Calls visit(input, affine, level) along a row.
  template <class Visit>
  void for_each_weight(int64_t row, const Visit& visit) const {
    const int64_t run = group_index.empty() ? format.group_width() : 1;
    for (int64_t first = 0; first < format.k; first += run) {
      const int64_t group = group_of(first);
      const Affine group_affine = affine(row, group);
      const int group_zero = zero(row, group);
      for (int64_t input = first; input < std::min(format.k, first + run); ++input) {
        visit(input, group_affine, format.level(code(row, input), group_zero));
      }
    }
  }

  Format format;
  HostBytes codes;  // [n, k], of format.code_bits each
  HostBytes zeros;  // [n, groups] of the same, if format.has_zeros
  std::array<HostBytes, all_planes.size()> planes;
  std::vector<int32_t> group_index;  // [k], or empty if groups are consecutive and even
};

void dequantize(const QuantizedMatrix& matrix, const View& weights, const Threads& threads);

}  // namespace nybble::impl
