#include "cuda/layout/tail.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

namespace nybble::impl::cuda {
namespace {

// The squared error of rounding table / unit to both types, each against its own precision. Where x has a mean, the
// errors of a group of 64 add up before they are squared.
double rounding_error(const Table& table, float unit) {
  double total = 0;
  for (const DType type : {DType::bf16, DType::f16}) {
    double sum = 0;
    double squares = 0;
    for (const float entry : table) {
      const float level = entry / unit;
      const double error = type == DType::bf16 ? (bf16_to_float(float_to_bf16(level)) - level) * 0x1p8
                                               : (f16_to_float(float_to_f16(level)) - level) * 0x1p11;
      sum += error;
      squares += error * error;
    }
    total += (squares + 3 * sum * sum) * unit * unit;
  }
  return total;
}

// A table has only 16 numbers, so some factor brings them all near to ones that 16 bits hold.
float choose_level_unit(const Table& table, bool rounds_table) {
  float largest = std::numeric_limits<float>::min() * 8;
  for (const float entry : table) largest = std::max(largest, std::abs(entry));
  const float power_of_two = std::ldexp(1.0F, std::ilogb(largest) - 3);
  if (!rounds_table) return power_of_two;

  constexpr int candidates = 4096;
  std::pair best{HUGE_VAL, power_of_two};
  for (int i = 0; i < candidates; ++i) {
    const float unit = power_of_two * (1 + static_cast<float>(i) / candidates);
    best = std::min(best, {rounding_error(table, unit), unit});
  }
  return best.second;
}

// For plain scales, where it is a good part of packing. Bits is a signed integer as wide as a scale: finite magnitudes
// are in the order of their bits, and below those of infinity.
template <class Bits>
float largest_scale(const QuantizedMatrix& stored, int64_t row) {
  const Format& format = stored.format;
  const Bits infinity = sizeof(Bits) == 4 ? 0x7f800000 : format.scale_type == DType::f16 ? 0x7c00 : 0x7f80;
  const uint8_t* scales = stored.plane_row(scale_plane, row);
  Bits largest = 0;
  for (int64_t group = 0; group < format.groups; ++group) {
    const Bits magnitude = load_unaligned<Bits>(scales, group) & std::numeric_limits<Bits>::max();
    largest = std::max<Bits>(largest, magnitude < infinity ? magnitude : 0);
  }
  if constexpr (sizeof(Bits) == 4) return std::bit_cast<float>(int32_t{largest});
  return format.scale_type == DType::f16 ? f16_to_float(largest) : bf16_to_float(largest);
}

// An offset counts as the scale that would take the middle of the levels as far from 0.
float largest_affine(const QuantizedMatrix& stored, int64_t row, float level_unit) {
  float largest = 0;
  for (int64_t group = 0; group < stored.format.groups; ++group) {
    const auto [scale, offset] = stored.affine(row, group);
    for (const float magnitude :
         {std::abs(scale * level_unit), offset == 0 ? 0 : std::abs(offset / 8 + scale * level_unit)}) {
      if (std::isfinite(magnitude)) largest = std::max(largest, magnitude);
    }
  }
  return largest;
}

float scale_bound(const QuantizedMatrix& stored, const Layout& layout, float level_unit, int64_t row) {
  if ((layout.family == Family::zero_point || layout.family == Family::floats) && !layout.has_subscales) {
    const auto largest = layout.scale_type == DType::f32 ? largest_scale<int32_t> : largest_scale<int16_t>;
    return std::min(level_unit * largest(stored, row), std::numeric_limits<float>::max());
  }
  const float largest = largest_affine(stored, row, level_unit);
  if (!layout.has_row_scales || largest == 0) return largest;

  // A kernel divides by the bound. If that is the row's scale times a power of two, the subscales are left, which 16
  // bits hold exactly.
  const float scale = std::abs(load(layout.scale_type, stored.plane_row(scale_plane, row), 0));
  int exponent = 0;
  const float mantissa = std::frexp(layout.scales_divide ? level_unit / scale : level_unit * scale, &exponent);
  const float largest_mantissa = std::frexp(largest, &exponent);
  const float bound = std::ldexp(mantissa, exponent + (mantissa < largest_mantissa ? 1 : 0));
  return std::isnormal(bound) ? bound : largest;
}

Lookups make_lookups(const Format& format, const Layout& layout) {
  Lookups lookups{.subscales = {},
                  .table = format.table,
                  .levels = {},
                  .level_unit = level_unit_of(layout.family, format.code_bits)};
  for (int byte = 0; byte < std::ssize(lookups.subscales); ++byte) {
    lookups.subscales[byte] = subscale_value(format.subscale, static_cast<uint8_t>(byte));
  }
  if (layout.family == Family::table) lookups.level_unit = choose_level_unit(format.table, layout.rounds_table);
  std::ranges::transform(format.table, lookups.levels.begin(), [&](float entry) { return entry / lookups.level_unit; });
  return lookups;
}

}  // namespace

void write_tail(const QuantizedMatrix& stored, const Layout& layout, BlobWriter& blob, const Threads& threads) {
  const Lookups lookups = make_lookups(stored.format, layout);
  const int64_t padded_rows = int64_t{layout.strips} * strip_rows;
  std::byte* bounds = blob.next(padded_rows * sizeof(float));
  threads.for_each(padded_rows, stored.format.k / step_columns, [&](int64_t row) {
    store_unaligned(bounds, row, row < layout.rows ? scale_bound(stored, layout, lookups.level_unit, row) : 0);
  });
  for (int64_t row = 0; layout.has_row_scales && row < padded_rows; ++row) {
    const uint8_t* scale = stored.plane_row(scale_plane, row < layout.rows ? row : 0);
    blob.append(std::as_bytes(std::span(scale, size_of(layout.scale_type))));
  }
  if (layout.has_lookups()) blob.append(std::as_bytes(std::span(&lookups, 1)));
}

bool has_close_scales(const QuantizedMatrix& matrix) {
  const Format& format = matrix.format;
  if (format.family != Family::zero_point || format.has_zeros || format.has_subscales()) return false;
  if (format.scale_type != DType::f16 || format.is_wide()) return false;
  constexpr int16_t infinity = 0x7c00;
  for (int64_t row = 0; row < format.n; ++row) {
    const uint8_t* scales = matrix.plane_row(scale_plane, row);
    int16_t largest = 0;
    int16_t smallest = infinity;
    for (int64_t group = 0; group < format.groups; ++group) {
      const int16_t magnitude = load_unaligned<int16_t>(scales, group) & 0x7fff;
      largest = std::max(largest, magnitude);
      smallest = std::min(smallest, magnitude == 0 ? infinity : magnitude);
    }
    if (largest >= infinity || f16_to_float(largest) > 32 * f16_to_float(smallest)) return false;
  }
  return true;
}

}  // namespace nybble::impl::cuda
