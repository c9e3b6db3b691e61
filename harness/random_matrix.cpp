#include "harness/random_matrix.hpp"

#include <fmt/format.h>

#include <cmath>
#include <utility>

#include "harness/random.hpp"

namespace nybble::harness {
namespace {

std::vector<uint8_t> random_nibbles(int64_t rows, int64_t columns, Random& random) {
  std::vector<uint8_t> bytes(rows * ((columns + 1) / 2));
  random.fill(bytes);
  return bytes;
}

HostArray random_scales(const MatrixFormat& format, int64_t groups, Random& random) {
  const double level_rms = format.zero_points ? 6.5 : 4.6;  // of code - zero
  const double typical = 1 / (level_rms * std::sqrt(static_cast<double>(format.k)));
  std::vector<float> scales(format.n * groups);
  for (float& scale : scales) {
    const double magnitude = typical * (0.5 + random.uniform());
    scale = static_cast<float>(random.one_in(2) ? magnitude : -magnitude);
  }
  return {format.scale_type, {scales.data(), DType::f32, format.n, groups}};
}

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
  return fmt::format("{} x {}, {}, {} scales{}{}{}", format.n, format.k,
                     format.group_size == whole_row ? "one group" : fmt::format("groups of {}", format.group_size),
                     name_of(format.scale_type), format.zero_points ? ", zero points" : "",
                     format.signed_codes ? ", signed" : "", format.act_order ? ", act-order" : "");
}

Arrays MatrixData::arrays() const {
  return {.n = format.n,
          .k = format.k,
          .group_size = format.group_size,
          .groups = scales.columns(),
          .scale_type = scales.dtype(),
          .signed_codes = format.signed_codes,
          .codes = codes.data(),
          .scales = scales.bytes().data(),
          .zeros = zeros.empty() ? nullptr : zeros.data(),
          .group_index = group_index.empty() ? nullptr : group_index.data()};
}

MatrixData random_matrix_data(const MatrixFormat& format, uint64_t seed) {
  Random random(seed, ~uint64_t{0});  // a stream that no row of a Gaussian array has
  const int64_t width = format.group_size == whole_row ? format.k : format.group_size;
  const int64_t groups = (format.k + width - 1) / width;
  return {.format = format,
          .codes = random_nibbles(format.n, format.k, random),
          .scales = random_scales(format, groups, random),
          .zeros = random_nibbles(format.n, format.zero_points ? groups : 0, random),
          .group_index = shuffled_groups(format.act_order ? format.k : 0, width, random)};
}

}  // namespace nybble::harness
