// Levels that just span a group's range spend their precision on its two extreme weights. The search tries finer and
// coarser steps, which clip those or happen to fit the rest better, and keeps whichever errs least.
#include "core/quantize.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <numeric>
#include <span>
#include <vector>

#include "core/error.hpp"

namespace nybble::impl {
namespace {

// Fractions of the step that spans the range. On Gaussian weights the best one is 0.92 to 0.98, by the group's size.
constexpr std::array trial_steps{1.05F, 0.97F, 0.94F, 0.91F, 0.87F, 0.82F};

constexpr float finest_scale(DType type) {
  return type == DType::f16 ? 0x1p-24F : type == DType::bf16 ? 0x1p-133F : 0x1p-149F;
}

// Below this many times the finest, a scale has too few bits to fit its group.
constexpr float coarse_scales = 16;

// Of the most important input's. No input counts for nothing, or a group of them would take any scale.
constexpr float least_importance = 0x1p-40F;

struct Levels {
  // Adding 1.5 * 2^23 leaves no bit for a fraction, and so rounds without a call or a branch.
  float nearest(float weight) const {
    constexpr float rounder = 0x1.8p23F;
    const float level = weight / (scale == 0 ? INFINITY : scale) + rounder - rounder;
    return std::min(std::max(level, -zero), top - zero);
  }

  float scale;
  float zero;
  float top;  // the largest code
};

// How some levels fit a group.
struct Fit {
  Levels levels;
  float
      squared_error;  // weighted by importance, and in units of the group's range, so that it cannot overflow or vanish
  float refitted_scale;  // the least-squares scale for the same codes
};

class Group {
 public:
  Group(std::span<const float> weights, const float* importance, const Format& format)
      : weights_(weights),
        importance_(importance),
        format_(format),
        middle_(static_cast<float>(format.middle())),
        top_(2 * middle_ - 1) {
    for (const float weight : weights) {
      low_ = std::min(low_, weight);
      high_ = std::max(high_, weight);
    }
  }

  float peak() const { return high_ > -low_ ? high_ : low_; }

  // Around a fixed zero the levels run from -8 to 7, or the like, so the scale's sign turns the longer side to the
  // larger weight.
  float spanning_step() const { return format_.has_zeros ? high_ / top_ - low_ / top_ : peak() / -middle_; }

  Levels spanning() const {
    const float scale = storable(spanning_step());
    return {scale, format_.has_zeros ? Levels{scale, 0, top_}.nearest(-low_) : middle_, top_};
  }

  Levels best() const {
    const Levels first = spanning();
    if (first.scale == 0) return first;
    Fit best = fit(first);
    const auto consider = [&](float scale, float zero) {
      const Fit trial = fit({storable(scale), zero, top_});
      if (trial.squared_error < best.squared_error) best = trial;
    };
    for (const float step : trial_steps) consider(first.scale * step, first.zero);
    consider(best.refitted_scale, first.zero);
    for (const float zero : {first.zero - 1, first.zero + 1}) {
      if (format_.has_zeros && zero >= 0 && zero <= top_) consider(best.levels.scale, zero);
    }
    consider(best.refitted_scale, best.levels.zero);
    return best.levels;
  }

 private:
  // Among the smallest numbers of a type, the nearest may be 0, or so much smaller that it would clip most weights.
  float storable(float scale) const {
    const float finest = finest_scale(format_.scale_type);
    if (std::abs(scale) < coarse_scales * finest)
      return std::copysign(std::ceil(std::abs(scale) / finest) * finest, scale);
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
        const float importance = importance_[first + lane];
        errors[lane] += importance * error * error;
        products[lane] += importance * error * level;
        squares[lane] += importance * level * level;
      }
    }
    const auto sum = [](const auto& terms) { return std::accumulate(terms.begin(), terms.end(), 0.0F); };
    return {levels, sum(errors), levels.scale + sum(products) / std::max(sum(squares), least_importance) * unit};
  }

  std::span<const float> weights_;  // padded with zeros to a multiple of group_granule
  const float* importance_;
  const Format& format_;
  float middle_;
  float top_;
  float low_ = 0;  // the range always holds 0, which then stays exact
  float high_ = 0;
};

// Padded like a row.
std::vector<float> relative_importance(const View& given, int64_t k) {
  std::vector<float> importance(round_up(k, group_granule), 1);
  if (given.rows == 0 && given.columns == 0) return importance;
  require_shape("the importance", given, 1, k);
  for (int64_t input = 0; input < k; ++input) {
    const float value = importance[input] = load(given.dtype, given.row(0), input);
    require(std::isfinite(value) && value >= 0, "input {} has an importance of {}; it must be finite, and not negative",
            input, value);
  }
  const float most = *std::max_element(importance.begin(), importance.begin() + k);
  for (float& value : std::span(importance).first(k)) value = std::max(most > 0 ? value / most : 1, least_importance);
  return importance;
}

// Returns whether a group was too small for the type of the scales.
bool quantize_row(const View& weights, int64_t row, std::span<const float> importance, bool search_scales,
                  QuantizedMatrix& matrix) {
  const Format& format = matrix.format;
  std::vector<float> values(round_up(format.k, group_granule));
  for (int64_t input = 0; input < format.k; ++input) {
    values[input] = load(weights.dtype, weights.row(row), input);
    require(std::isfinite(values[input]), "weight [{}, {}] is {}; only finite weights can be quantized", row, input,
            values[input]);
  }
  uint8_t* codes = matrix.code_row(row);
  bool underflows = false;
  for (int64_t index = 0; index < format.groups; ++index) {
    const int64_t first = index * format.group_width();
    const int64_t end = std::min(first + format.group_width(), format.k);
    const Group group({&values[first], static_cast<size_t>(round_up(end - first, group_granule))}, &importance[first],
                      format);
    require(std::isfinite(group.spanning().scale), "row {} has a weight of {}, too large for {} scales; use f32 scales",
            row, group.peak(), name_of(format.scale_type));
    const float step = std::abs(group.spanning_step());
    underflows = underflows || (step > 0 && step < coarse_scales * finest_scale(format.scale_type));

    const Levels levels = search_scales ? group.best() : group.spanning();
    store(format.scale_type, matrix.plane_row(scale_plane, row), index, levels.scale);
    if (format.has_zeros) matrix.set_zero(row, index, static_cast<int>(levels.zero));
    const auto code = [&](int64_t input) { return static_cast<int>(levels.nearest(values[input]) + levels.zero); };
    if (format.is_wide()) {
      for (int64_t input = first; input < end; ++input) set_code(codes, input, format.code_bits, code(input));
      continue;
    }
    for (int64_t pair = first / 2; pair < nibble_bytes(end); ++pair) {
      codes[pair] = static_cast<uint8_t>(code(2 * pair) | code(2 * pair + 1) << 4);
    }
  }
  return underflows;
}

}  // namespace

QuantizedMatrix quantize(const View& weights, const QuantizeOptions& options, const Threads& threads) {
  QuantizedMatrix matrix({.n = weights.rows,
                          .k = weights.columns,
                          .group_size = options.group_size,
                          .groups = count_groups(weights.columns, options.group_size),
                          .scale_type = options.scale_type,
                          .has_zeros = options.zero_points,
                          .code_bits = options.code_bits});
  const std::vector<float> importance = relative_importance(options.importance, weights.columns);
  std::atomic<bool> underflows = false;
  threads.for_each(weights.rows, weights.columns, [&](int64_t row) {
    if (quantize_row(weights, row, importance, options.search_scales, matrix)) underflows = true;
  });
  // f16 weights are whole multiples of the finest f16 scale, and so are never too small for it.
  if (underflows && options.scale_type == DType::f16 && weights.dtype != DType::f16) {
    QuantizeOptions with_more_range = options;
    with_more_range.scale_type = DType::bf16;
    return quantize(weights, with_more_range, threads);
  }
  matrix.normalize();
  return matrix;
}

}  // namespace nybble::impl
