#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/refusal.hpp"
#include "harness/checks.hpp"
#include "harness/random.hpp"

namespace nybble::test {
namespace {

using namespace harness;

HostArray round_trip(const HostArray& weights, const QuantizeOptions& options) {
  HostArray result(DType::f32, weights.rows(), weights.columns());
  quantize(weights.view(), options).dequantize(result.view());
  return result;
}

TEST(Quantize, KeepsWeightsThatLieOnItsLevels) {
  HostArray weights(DType::f32, 3, 16);
  for (int code = 0; code < 16; ++code) {
    weights.set(0, code, 0.25 * (code - 8));
    weights.set(1, code, -0.25 * (code - 8));
  }
  EXPECT_EQ(round_trip(weights, {}).values(), weights.values());
  for (int code = 0; code < 16; ++code) weights.set(2, code, 0.5 * (code - 3));
  EXPECT_EQ(round_trip(weights, {.zero_points = true}).values(), weights.values());
}

TEST(Quantize, PicksTheNearestLevel) {
  const HostArray weights = gaussian(DType::bf16, 6, 101, 1, {.mean = 0.5F});
  for (const DType scale_type : {DType::f16, DType::bf16, DType::f32}) {
    for (const bool zero_points : {false, true}) {
      const QuantizeOptions options{32, scale_type, zero_points};
      const QuantizedMatrix matrix = quantize(weights.view(), options);
      const Arrays arrays = matrix.arrays();
      ASSERT_EQ(arrays.scale_type, scale_type);
      ASSERT_EQ(arrays.zeros != nullptr, zero_points);
      const HostArray scales(DType::f64, {arrays.scales, scale_type, 6, 4});
      const HostArray result = round_trip(weights, options);
      for (int64_t row = 0; row < 6; ++row) {
        for (int64_t input = 0; input < 101; ++input) {
          const int64_t group = input / 32;
          const int zero = zero_points ? arrays.zeros[row * 2 + group / 2] >> (group % 2 * 4) & 15 : 8;
          const double scale = scales.get(row, group);
          const double level = weights.get(row, input) / scale;
          const double distance = std::abs(std::clamp<double>(std::round(level), -zero, 15 - zero) - level);
          ASSERT_NEAR(std::abs(result.get(row, input) / scale - level), distance, 1e-5) << row << ", " << input;
        }
      }
    }
  }
}

// Rounding to steps of s errs by s / sqrt(12). The largest of 128 Gaussian magnitudes is near 2.8 and their range near
// 5.2, so both kinds of step are near 0.35.
TEST(Quantize, LosesWhatSixteenLevelsMust) {
  const HostArray weights = gaussian(DType::f32, 64, 1024, 2);
  for (const bool zero_points : {false, true}) {
    const HostArray rounded = round_trip(weights, {.zero_points = zero_points, .search_scales = false});
    EXPECT_NEAR(relative_error(rounded, weights), 0.35 / std::sqrt(12), 0.01);
  }
}

// A row is one group here.
TEST(Quantize, SearchBeatsSpanningOverallAndLosesInNoGroup) {
  for (const int64_t size : {32, 64, 128}) {
    const HostArray weights = gaussian(DType::bf16, 300, size, size);
    for (const bool zero_points : {false, true}) {
      const HostArray spanned = round_trip(weights, {size, DType::bf16, zero_points, false});
      const HostArray searched = round_trip(weights, {size, DType::bf16, zero_points, true});
      EXPECT_LT(relative_error(searched, weights), 0.97 * relative_error(spanned, weights)) << size;
      for (int64_t row = 0; row < weights.rows(); ++row) {
        const auto error = [&](const HostArray& rounded) {
          double sum = 0;
          for (int64_t i = 0; i < size; ++i) sum += std::pow(rounded.get(row, i) - weights.get(row, i), 2);
          return sum;
        };
        ASSERT_LE(error(searched), error(spanned) * (1 + 1e-5)) << size << ", row " << row;
      }
    }
  }
}

HostArray times(double factor, const HostArray& values, DType type) {
  std::vector<double> scaled = values.values();
  for (double& value : scaled) value *= factor;
  return {type, {scaled.data(), DType::f64, values.rows(), values.columns()}};
}

TEST(Quantize, LosesNoMoreOfWeightsThatAreTiny) {
  for (const auto& [type, factor] : {std::pair{DType::f32, 1e-5},
                                     {DType::f32, 1e-7},
                                     {DType::bf16, 1e-30},
                                     {DType::f16, 1e-5},
                                     {DType::f16, 1e-7}}) {
    const HostArray weights = times(factor, gaussian(DType::f32, 16, 256, 4), type);
    for (const bool zero_points : {false, true}) {
      EXPECT_LT(relative_error(round_trip(weights, {.zero_points = zero_points}), weights), 0.11) << factor;
    }
  }
}

TEST(Quantize, TakesBf16ScalesOnlyForAGroupThatNeedsThem) {
  HostArray weights(DType::f32, 2, 256);
  weights.set(0, 0, 1);
  EXPECT_EQ(quantize(weights.view()).arrays().scale_type, DType::f16);
  weights.set(0, 200, 0x1p-40);
  EXPECT_EQ(quantize(weights.view()).arrays().scale_type, DType::bf16);
  EXPECT_EQ(round_trip(weights, {}).values(), weights.values());
}

TEST(Quantize, SparesTheInputsThatMatter) {
  const HostArray weights = gaussian(DType::f32, 200, 64, 5);
  HostArray importance(DType::f32, 1, 64);
  importance.fill(1);
  EXPECT_TRUE(same_matrix(quantize(weights.view(), {.importance = importance.view()}), quantize(weights.view())));
  importance.set(0, 7, 1000);
  const auto error_of_input = [&](const QuantizeOptions& options) {
    const HostArray rounded = round_trip(weights, options);
    double sum = 0;
    for (int64_t row = 0; row < 200; ++row) sum += std::pow(rounded.get(row, 7) - weights.get(row, 7), 2);
    return sum;
  };
  EXPECT_LT(error_of_input({.importance = importance.view()}), 0.5 * error_of_input({}));

  importance.set(0, 7, -1);
  EXPECT_TRUE(
      refuses([&] { quantize(weights.view(), {.importance = importance.view()}); }, "input 7 has an importance of -1"));
  EXPECT_TRUE(refuses([&] { quantize(weights.view(), {.importance = weights.view()}); }, "the importance"));
}

TEST(Quantize, IgnoresTheThreadCount) {
  const HostArray weights = gaussian(DType::f16, 300, 2048, 3);
  EXPECT_TRUE(same_matrix(quantize(weights.view(), {.threads = {1}}), quantize(weights.view(), {.threads = {3}})));
}

TEST(Quantize, RefusesWhatItCannotHold) {
  HostArray weights(DType::f32, 300, 2048);
  const auto quantizing = [&] { quantize(weights.view(), {.threads = {3}}); };
  weights.set(299, 7, std::numeric_limits<double>::quiet_NaN());
  EXPECT_TRUE(refuses(quantizing, "weight [299, 7] is nan"));
  weights.set(299, 7, 1e6);
  EXPECT_TRUE(refuses(quantizing, "too large for f16 scales"));
  EXPECT_EQ(round_trip(weights, {.scale_type = DType::f32}).get(299, 7), 1e6);
  EXPECT_TRUE(refuses([&] { quantize(weights.view(), {.group_size = 20}); }, "the group size is 20"));
  EXPECT_TRUE(refuses([] { quantize({nullptr, DType::f32, 0, 16}); }, "n is 0"));
}

}  // namespace
}  // namespace nybble::test
