#include "harness/random_matrix.hpp"

#include <fmt/format.h>

#include <array>
#include <cmath>
#include <utility>

#include "harness/random.hpp"

namespace nybble::harness {
namespace {

std::vector<uint8_t> random_codes(const MatrixFormat& format, int64_t columns, Random& random) {
  std::vector<uint8_t> bytes(format.n * ((columns * format.code_bits + 7) / 8));
  random.fill(bytes);
  if (format.levels != Levels::float8) return bytes;
  for (uint8_t& code : bytes) code -= (code & 0x7f) == 0x7f ? 1 : 0;  // NaN
  return bytes;
}

// By which levels are larger than those of nibbles.
double level_size(const MatrixFormat& format) {
  return format.levels == Levels::float8 ? 22 : 1 << (format.code_bits - 4);
}

HostArray random_scales(const MatrixFormat& format, int64_t groups, Random& random) {
  const double level_rms = (format.zero_points ? 6.5 : 4.6) * level_size(format);  // of code - zero
  const double typical = 1 / (level_rms * std::sqrt(static_cast<double>(format.k)));
  std::vector<float> scales(format.n * groups);
  for (float& scale : scales) {
    const double magnitude = (format.scales_divide ? 1 / typical : typical) * (0.5 + random.uniform());
    scale = static_cast<float>(random.one_in(2) ? magnitude : -magnitude);
  }
  return {format.scale_type, {scales.data(), DType::f32, format.n, groups}};
}

// They put 0 somewhere among the levels.
HostArray random_offsets(const MatrixFormat& format, const HostArray& scales, Random& random) {
  if (format.levels != Levels::offsets && format.levels != Levels::float_zeros) return {format.scale_type, 0, 0};
  std::vector<double> offsets = scales.values();
  for (double& offset : offsets) {
    const double zero = (5 + 5 * random.uniform()) * level_size(format);
    offset = format.levels == Levels::float_zeros ? zero : format.scales_divide ? offset / -zero : offset * -zero;
  }
  return {format.scale_type, {offsets.data(), DType::f64, scales.rows(), scales.columns()}};
}

// Uneven steps that are the same for every seed. Only an f32 table has any that 16 bits cannot hold.
std::vector<float> make_table(const MatrixFormat& format) {
  if (format.levels == Levels::float4) return {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
  if (format.levels != Levels::table && format.levels != Levels::f32_table) return {};
  std::vector<float> table{0.5, -7, 3, 0, 9, -1.25, 6, -4, 1.75, -9.5, 2, -0.25, 4.5, -2.5, -5, 7.5};
  if (format.levels == Levels::f32_table) {
    for (float& level : table) level *= std::sqrt(std::abs(level) / 7);
  }
  return table;
}

// Each within a few times of 1.
std::vector<uint8_t> random_subscales(SubscaleType type, int64_t count, Random& random) {
  std::vector<uint8_t> bytes(type == SubscaleType::none ? 0 : count);
  for (uint8_t& byte : bytes) {
    byte = type == SubscaleType::int8   ? random.between(-2, 3)
           : type == SubscaleType::e4m3 ? random.between(0x28, 0x43)
                                        : random.between(125, 128);
  }
  return bytes;
}

template <class Value>
const Value* data_or_null(const std::vector<Value>& values) {
  return values.empty() ? nullptr : values.data();
}

int64_t group_width(const MatrixFormat& format) {
  return format.group_size == whole_row ? format.k : format.group_size;
}

int64_t count_groups(const MatrixFormat& format) { return (format.k - 1) / group_width(format) + 1; }

std::vector<int32_t> shuffled_groups(int64_t k, int64_t width, Random& random) {
  std::vector<int32_t> index(k);
  for (int64_t input = 0; input < k; ++input) {
    index[input] = static_cast<int32_t>(input / width);
    std::swap(index[input], index[random.between(0, input)]);
  }
  return index;
}

}  // namespace

std::string describe(const MatrixFormat& format) {
  constexpr std::array levels{"",       ", float zeros", ", offsets", ", a table", ", an f32 table",
                              ", E2M1", ", float codes"};
  constexpr std::array subscale_types{"", "int8", "e4m3", "e8m0"};
  const std::string subscales =
      format.subscale_type == SubscaleType::none
          ? ""
          : fmt::format(" {} {} subscales", format.scales_divide ? "under" : "times",
                        subscale_types.at(static_cast<size_t>(format.subscale_type))) +
                (format.scale_span == whole_row ? "" : fmt::format(" in runs of {}", format.scale_span));
  return fmt::format("{} x {}, {}{}, {} scales{}{}{}{}{}", format.n, format.k,
                     format.code_bits == 4 ? "" : fmt::format("{} bits, ", format.code_bits),
                     format.group_size == whole_row ? "one group" : fmt::format("groups of {}", format.group_size),
                     name_of(format.scale_type), subscales, levels.at(static_cast<size_t>(format.levels)),
                     format.zero_points ? ", zero points" : "", format.signed_codes ? ", signed" : "",
                     format.act_order ? ", act-order" : "");
}

Arrays MatrixData::arrays() const {
  return {.n = format.n,
          .k = format.k,
          .group_size = format.group_size,
          .groups = count_groups(format),
          .scale_type = scales.dtype(),
          .signed_codes = format.signed_codes,
          .codes = codes.data(),
          .scales = scales.bytes().data(),
          .zeros = data_or_null(zeros),
          .float_zeros = format.levels == Levels::float_zeros ? offsets.bytes().data() : nullptr,
          .offsets = format.levels == Levels::offsets ? offsets.bytes().data() : nullptr,
          .table = data_or_null(table),
          .group_index = data_or_null(group_index),
          .subscale_type = format.subscale_type,
          .subscales = data_or_null(subscales),
          .suboffsets = data_or_null(suboffsets),
          .scale_span = format.scale_span,
          .scales_divide = format.scales_divide,
          .code_bits = format.code_bits,
          .float_codes = format.levels == Levels::float8};
}

MatrixData random_matrix_data(const MatrixFormat& format, uint64_t seed) {
  Random random(seed, ~uint64_t{0});  // a stream that no row of a Gaussian array has
  const int64_t groups = count_groups(format);
  const int64_t scales = format.scale_span == whole_row ? 1 : (groups - 1) / format.scale_span + 1;
  MatrixData data{.format = format,
                  .codes = random_codes(format, format.k, random),
                  .scales = random_scales(format, scales, random),
                  .zeros = random_codes(format, format.zero_points ? groups : 0, random),
                  .group_index = shuffled_groups(format.act_order ? format.k : 0, group_width(format), random),
                  .offsets = {format.scale_type, 0, 0},
                  .table = make_table(format),
                  .subscales = random_subscales(format.subscale_type, format.n * groups, random),
                  .suboffsets = {}};
  data.offsets = random_offsets(format, data.scales, random);
  if (format.levels == Levels::offsets) {
    data.suboffsets = random_subscales(format.subscale_type, format.n * groups, random);
  }
  return data;
}

}  // namespace nybble::harness
