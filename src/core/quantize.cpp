// Levels that just span a group's range spend their precision on its two extreme weights. The search tries finer and
// coarser steps, which clip those or happen to fit the rest better, and keeps whichever errs least.
#include "core/quantize.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <span>
#include <vector>

#include "core/error.hpp"

namespace nybble::impl {
namespace {

// Fractions of the step that spans the range. On Gaussian weights the best one is 0.92 to 0.98, by the group's size.
constexpr std::array trial_steps{1.05F, 0.97F, 0.94F, 0.91F, 0.87F, 0.82F};

struct Levels {
  // Adding 1.5 * 2^23 leaves no bit for a fraction, and so rounds without a call or a branch.
  float nearest(float weight) const {
    constexpr float rounder = 0x1.8p23F;
    const float level = weight / (scale == 0 ? INFINITY : scale) + rounder - rounder;
    return std::min(std::max(level, -zero), 15 - zero);
  }

  float scale;
  float zero;
};

// How some levels fit a group.
struct Fit {
  Levels levels;
  float squared_error;   // in units of the group's range, so that it cannot overflow or vanish
  float refitted_scale;  // the least-squares scale for the same codes
};

class Group {
 public:
  Group(std::span<const float> weights, const Format& format) : weights_(weights), format_(format) {
    for (const float weight : weights) {
      low_ = std::min(low_, weight);
      high_ = std::max(high_, weight);
    }
  }

  float peak() const { return high_ > -low_ ? high_ : low_; }

  // Around a fixed zero the levels run from -8 to 7, so the scale's sign turns the longer side to the larger weight.
  Levels spanning() const {
    if (!format_.has_zeros) return {storable(peak() / -8), 8};
    const float scale = storable(high_ / 15 - low_ / 15);
    return {scale, Levels{scale, 0}.nearest(-low_)};
  }

  Levels best() const {
    const Levels first = spanning();
    if (first.scale == 0) return first;
    Fit best = fit(first);
    const auto consider = [&](float scale, float zero) {
      const Fit trial = fit({storable(scale), zero});
      if (trial.squared_error < best.squared_error) best = trial;
    };
    for (const float step : trial_steps) consider(first.scale * step, first.zero);
    consider(best.refitted_scale, first.zero);
    for (const float zero : {first.zero - 1, first.zero + 1}) {
      if (format_.has_zeros && zero >= 0 && zero <= 15) consider(best.levels.scale, zero);
    }
    consider(best.refitted_scale, best.levels.zero);
    return best.levels;
  }

 private:
  float storable(float scale) const {
    std::array<std::byte, sizeof(double)> stored{};
    store(format_.scale_type, stored.data(), 0, scale);
    return load(format_.scale_type, stored.data(), 0);
  }

  // The sums have a fixed number of lanes, so they vectorize and still do not depend on the instruction set.
  Fit fit(Levels levels) const {
    constexpr size_t lanes = 8;
    std::array<float, lanes> errors{};
    std::array<float, lanes> products{};
    std::array<float, lanes> squares{};
    const float unit = std::max(std::abs(peak()), 0x1p-126F);
    const float per_unit = 1 / unit;
    for (size_t first = 0; first < weights_.size(); first += lanes) {
#pragma omp simd
      for (size_t lane = 0; lane < lanes; ++lane) {
        const float weight = weights_[first + lane];
        const float level = levels.nearest(weight);
        const float error = (weight - levels.scale * level) * per_unit;
        errors[lane] += error * error;
        products[lane] += error * level;
        squares[lane] += level * level;
      }
    }
    const auto sum = [](const auto& terms) { return std::accumulate(terms.begin(), terms.end(), 0.0F); };
    return {levels, sum(errors), levels.scale + sum(products) / std::max(sum(squares), 1.0F) * unit};
  }

  std::span<const float> weights_;  // padded with zeros to a multiple of group_granule
  const Format& format_;
  float low_ = 0;  // the range always holds 0, which then stays exact
  float high_ = 0;
};

void quantize_row(const View& weights, int64_t row, bool search_scales, QuantizedMatrix& matrix) {
  const Format& format = matrix.format;
  std::vector<float> values(round_up(format.k, group_granule));
  for (int64_t input = 0; input < format.k; ++input) {
    values[input] = load(weights.dtype, weights.row(row), input);
    require(std::isfinite(values[input]), "weight [{}, {}] is {}; only finite weights can be quantized", row, input,
            values[input]);
  }
  uint8_t* codes = matrix.code_row(row);
  for (int64_t index = 0; index < format.groups; ++index) {
    const int64_t first = index * format.group_width();
    const int64_t end = std::min(first + format.group_width(), format.k);
    const Group group({&values[first], static_cast<size_t>(round_up(end - first, group_granule))}, format);
    require(std::isfinite(group.spanning().scale), "row {} has a weight of {}, too large for {} scales; use f32 scales",
            row, group.peak(), name_of(format.scale_type));

    const Levels levels = search_scales ? group.best() : group.spanning();
    store(format.scale_type, matrix.plane_row(scale_plane, row), index, levels.scale);
    if (format.has_zeros) set_nibble(matrix.zero_row(row), index, static_cast<int>(levels.zero));
    const auto code = [&](int64_t input) { return static_cast<int>(levels.nearest(values[input]) + levels.zero); };
    for (int64_t pair = first / 2; pair < nibble_bytes(end); ++pair) {
      codes[pair] = static_cast<uint8_t>(code(2 * pair) | code(2 * pair + 1) << 4);
    }
  }
}

}  // namespace

QuantizedMatrix quantize(const View& weights, const QuantizeOptions& options, const Threads& threads) {
  QuantizedMatrix matrix({.n = weights.rows,
                          .k = weights.columns,
                          .group_size = options.group_size,
                          .groups = count_groups(weights.columns, options.group_size),
                          .scale_type = options.scale_type,
                          .has_zeros = options.zero_points});
  threads.for_each(weights.rows, weights.columns,
                   [&](int64_t row) { quantize_row(weights, row, options.search_scales, matrix); });
  matrix.normalize();
  return matrix;
}

}  // namespace nybble::impl
