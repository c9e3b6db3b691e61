#include "core/quantize.hpp"

#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

#include "core/error.hpp"

namespace nybble::impl {
namespace {

// Clamps first, so that the conversion is defined, and rounds by truncating a positive number.
int nearest_code(float level, int zero) {
  return static_cast<int>(std::clamp(level + static_cast<float>(zero), 0.0F, 15.0F) + 0.5F);  // NOLINT(*-roundings)
}

void quantize_group(std::span<const float> weights, int64_t row, int64_t group, QuantizedMatrix& matrix) {
  const Format& format = matrix.format;
  // The range always holds 0, which then stays exact.
  float low = 0;
  float high = 0;
  for (const float weight : weights) {
    low = std::min(low, weight);
    high = std::max(high, weight);
  }

  // Around a fixed zero the levels run from -8 to 7, so the scale's sign turns the longer side to the larger weight.
  const float peak = high > -low ? high : low;
  store(format.scale_type, matrix.scale_row(row), group, format.has_zeros ? high / 15 - low / 15 : peak / -8);
  const float scale = matrix.scale(row, group);
  require(std::isfinite(scale), "row {} has a weight of {}, too large for {} scales; use f32 scales", row, peak,
          name_of(format.scale_type));

  const auto level = [scale](float weight) { return scale == 0 ? 0 : weight / scale; };
  const int zero = format.has_zeros ? nearest_code(level(-low), 0) : 8;
  if (format.has_zeros) set_nibble(matrix.zero_row(row), group, zero);
  uint8_t* codes = matrix.code_row(row) + group * format.group_width() / 2;
  for (int64_t i = 0; i < std::ssize(weights); ++i) set_nibble(codes, i, nearest_code(level(weights[i]), zero));
}

}  // namespace

QuantizedMatrix quantize(const View& weights, const QuantizeOptions& options, const Threads& threads) {
  QuantizedMatrix matrix({.n = weights.rows,
                          .k = weights.columns,
                          .group_size = options.group_size,
                          .groups = count_groups(weights.columns, options.group_size),
                          .scale_type = options.scale_type,
                          .has_zeros = options.zero_points});
  const Format& format = matrix.format;
  threads.for_each(format.n, format.k, [&](int64_t row) {
    std::vector<float> values(format.k);
    for (int64_t input = 0; input < format.k; ++input) {
      values[input] = load(weights.dtype, weights.row(row), input);
      require(std::isfinite(values[input]), "weight [{}, {}] is {}; only finite weights can be quantized", row, input,
              values[input]);
    }
    for (int64_t group = 0; group < format.groups; ++group) {
      const int64_t first = group * format.group_width();
      const int64_t width = std::min(format.group_width(), format.k - first);
      quantize_group(std::span(values).subspan(first, width), row, group, matrix);
    }
  });
  matrix.normalize();
  return matrix;
}

}  // namespace nybble::impl
