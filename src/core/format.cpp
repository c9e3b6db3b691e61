#include "core/format.hpp"

#include <cmath>
#include <numeric>

#include "core/error.hpp"

namespace nybble::impl {
namespace {

// Rows and columns are counted in 32 bits, with room for padding; their products in 64.
constexpr int64_t max_dimension = int64_t{1} << 30;

void require_dimension(const char* name, int64_t value) {
  require(value >= 1 && value <= max_dimension, "{} is {}; it must be from 1 to 2^30", name, value);
}

}  // namespace

void validate(const Format& format) {
  require_dimension("n", format.n);
  require_dimension("k", format.k);
  require_dimension("the number of groups", format.groups);
  require_dimension("the scale span", format.scale_span);
  require(is_kernel_type(format.scale_type), "the scales have dtype {}; use NYBBLE_F16, NYBBLE_BF16 or NYBBLE_F32",
          static_cast<int>(format.scale_type));
  require(format.subscale >= Subscale::none && format.subscale <= Subscale::e8m0,
          "the subscales have type {}; use NYBBLE_SUBSCALE_INT8, NYBBLE_SUBSCALE_E4M3 or NYBBLE_SUBSCALE_E8M0",
          static_cast<int>(format.subscale));
  require(format.has_subscales() || (format.scale_span == 1 && !format.scales_divide),
          "there are no subscales; without them scale_span must be 1 and scales_divide false");
  require(!format.has_subscales() || !format.float_zeros, "there are subscales and float zeros; use offsets");
  require(format.family == Family::zero_point || !format.signed_codes,
          "the codes are signed; with {} they must be unsigned", name_of(format.family));
  const int bits = format.code_bits;
  require(bits == 4 || bits == 5 || bits == 6 || bits == 8, "the codes have {} bits; they must have 4, 5, 6 or 8",
          bits);
  require(format.family != Family::table || bits == 4, "the codes have {} bits; with a table they must have 4", bits);
  require(format.family != Family::floats || bits == 8, "the codes have {} bits; float codes must have 8", bits);
  for (const float level : format.table) require(std::isfinite(level), "the table holds {}; it must be finite", level);
}

int64_t count_groups(int64_t k, int64_t group_size) {
  require_dimension("k", k);
  if (group_size == whole_row || group_size >= k) return 1;
  require(group_size > 0 && group_size % group_granule == 0,
          "the group size is {}; it must be a multiple of {} or span the whole row", group_size, group_granule);
  return ceil_div(k, group_size);
}

Format with_groups(Format format, std::span<const int32_t> groups) {
  format.groups = std::ssize(groups);
  if (!format.has_subscales()) return format;
  int64_t span = 0;
  for (int64_t i = 1; i < format.groups; ++i) {
    if (groups[i] / format.scale_span != groups[i - 1] / format.scale_span) span = std::gcd(span, i);
  }
  format.scale_span = span != 0 ? span : format.groups;
  return format;
}

}  // namespace nybble::impl
