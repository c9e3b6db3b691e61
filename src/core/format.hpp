// Everything about a matrix but its arrays, and what its numbers mean.
#pragma once

#include <nybble/matrix.h>

#include <array>
#include <cstdint>
#include <span>

#include "core/arithmetic.hpp"
#include "core/dtype.hpp"
#include "core/subscale.hpp"

namespace nybble::impl {

inline constexpr int64_t whole_row = NYBBLE_WHOLE_ROW;

// Groups are multiples of this, the depth of one tensor-core product.
inline constexpr int64_t group_granule = 16;

enum class Family {
  zero_point,  // scale * (code - zero)
  offset,      // scale * code + offset
  table,       // scale * table[code]
  floats       // scale * code, where a code is an E4M3 number
};

constexpr const char* name_of(Family family) {
  return std::array{"integer zero points", "offsets", "a table", "float codes"}[static_cast<size_t>(family)];
}

using Table = std::array<float, 16>;

// The four-bit floats of MXFP4 and NVFP4.
inline constexpr Table e2m1_table{0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};

// The arrays that hold whole bytes for groups. Slicing and packing move them all alike.
enum Plane { scale_plane, offset_plane, subscale_plane, suboffset_plane };
inline constexpr std::array all_planes{scale_plane, offset_plane, subscale_plane, suboffset_plane};

struct PlaneShape {
  constexpr int64_t row_bytes() const { return values * value_bytes; }

  int64_t values;  // in a row; 0 if the matrix has no such plane
  int value_bytes;
  int64_t span;  // the groups that share a value
};

// A group's weights are scale * level + offset, with the product rounded to f32 first.
struct Affine {
  float scale;
  float offset = -0.0F;  // the one number whose addition changes no bit
};

// What scales and subscales mean, for the host and for a GPU. `format` has the flags below, and the two functions give
// a group's value of a plane as a float.
template <class Flags, class Coarse, class Fine>
constexpr Affine affine_of(const Flags& format, bool has_subscales, const Coarse& coarse, const Fine& fine) {
  const auto combine = [&](Plane of_span, Plane of_group) -> float {
    if (!has_subscales) return coarse(of_span);
    return format.scales_divide ? fine(of_group) / coarse(of_span) : fine(of_group) * coarse(of_span);
  };
  const float scale = combine(scale_plane, subscale_plane);
  if (format.family != Family::offset) return {scale};
  const float offset = combine(offset_plane, suboffset_plane);
  return {scale, format.float_zeros ? -scale * offset : offset};
}

struct Format {
  int64_t n = 0;
  int64_t k = 0;
  int64_t group_size = whole_row;
  int64_t groups = 1;
  DType scale_type = DType::f16;
  bool signed_codes = false;
  bool has_zeros = false;
  Family family = Family::zero_point;
  bool float_zeros = false;  // the offset plane holds zero points, and an offset is -scale * zero
  Subscale subscale = Subscale::none;
  int64_t scale_span = 1;
  bool scales_divide = false;
  Table table = {};
  int code_bits = 4;  // of zero points too

  constexpr bool is_wide() const { return code_bits > 4; }

  // The zero point of a matrix that has none.
  constexpr int middle() const { return 1 << (code_bits - 1); }

  // What groups are multiples of. Five bits are stored in runs of 32 columns: see wide_codes.hpp.
  constexpr int64_t granule() const { return code_bits % 2 == 0 ? group_granule : 2 * group_granule; }

  // The inputs in each group but the last, for a matrix without a group index.
  constexpr int64_t group_width() const { return group_size == whole_row ? k : group_size; }

  // A two's complement code XOR the middle is its value plus that. Code and zero both move, so their difference stays.
  constexpr int sign_flip() const { return signed_codes ? middle() : 0; }

  constexpr bool has_subscales() const { return subscale != Subscale::none; }

  constexpr PlaneShape shape_of(Plane plane) const {
    const bool absent = family != Family::offset && (plane == offset_plane || plane == suboffset_plane);
    if (plane == subscale_plane || plane == suboffset_plane) return {absent || !has_subscales() ? 0 : groups, 1, 1};
    return {absent ? 0 : ceil_div(groups, scale_span), size_of(scale_type), scale_span};
  }

  constexpr int64_t code_row_bytes() const { return bytes_of_codes(k, code_bits); }
  constexpr int64_t zero_row_bytes() const { return has_zeros ? bytes_of_codes(groups, code_bits) : 0; }
  constexpr int64_t row_bytes() const {
    int64_t bytes = code_row_bytes() + zero_row_bytes();
    for (const Plane plane : all_planes) bytes += shape_of(plane).row_bytes();
    return bytes;
  }

  float level(int code, int zero) const {
    if (family == Family::floats) return e4m3_to_float(static_cast<uint8_t>(code));
    return family == Family::table ? table[code] : static_cast<float>(family == Family::offset ? code : code - zero);
  }

  // In any layout: `locate(plane, index)` gives the address of a value of the row.
  template <class Locate>
  Affine affine(int64_t group, const Locate& locate) const {
    return affine_of(
        *this, has_subscales(),
        [&](Plane plane) { return load(scale_type, locate(plane, has_subscales() ? group / scale_span : group), 0); },
        [&](Plane plane) { return subscale_value(subscale, *locate(plane, group)); });
  }

  bool operator==(const Format&) const = default;
};

// Refuses sizes and types that no matrix can have.
void validate(const Format& format);

// The groups in a row of k inputs. Refuses a k or a group size that no matrix can have.
int64_t count_groups(int64_t k, int64_t group_size);

// The format of a matrix whose groups are these of another, in this order. Its scales span as many as they still can.
Format with_groups(Format format, std::span<const int32_t> groups);

}  // namespace nybble::impl
