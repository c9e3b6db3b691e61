// The harness judges everything else, so it must be seen to notice what is wrong.
#include <gtest/gtest.h>

#include <cmath>

#include "harness/checks.hpp"
#include "harness/device_array.hpp"
#include "harness/random.hpp"
#include "harness/random_matrix.hpp"

namespace nybble::harness {
namespace {

TEST(Harness, GaussianDataHasItsMomentsAndFollowsItsSeed) {
  const HostArray array = gaussian(DType::f32, 500, 1000, 1, {.mean = 3, .deviation = 2});
  for (const auto& [power, moment] : {std::pair(1, 0), {2, 1}, {4, 3}}) {
    double sum = 0;
    for (const double value : array.values()) sum += std::pow((value - 3) / 2, power);
    EXPECT_NEAR(sum / 500000, moment, 0.01 * power * power);
  }
  EXPECT_TRUE(array == gaussian(DType::f32, 500, 1000, 1, {3, 2}));
  EXPECT_GT(count_differences(array, gaussian(DType::f32, 500, 1000, 2, {3, 2})), 499000);
}

TEST(Harness, BoundsAreThePromisedOnes) {
  const HostArray exact = gaussian(DType::f64, 4, 1000, 3);
  const HostArray y(DType::bf16, exact.view());
  const double r = relative_error(y, exact);
  const auto bound = [&](const CallKind& kind) { return measure_accuracy(y, exact, kind).bound; };
  EXPECT_NEAR(r, 1.66e-3, 1e-4);
  EXPECT_EQ(bound({16, DType::bf16, DType::bf16}), 1.1 * r);
  EXPECT_EQ(bound({16, DType::bf16, DType::f32}), 1.1 * r);
  EXPECT_EQ(bound({17, DType::bf16, DType::bf16}), 2 * r);
  EXPECT_EQ(bound({1, DType::bf16, DType::bf16, true}), 2 * r);
  EXPECT_EQ(bound({100, DType::f32, DType::f32}), 1e-4);
}

TEST(Harness, NanIsNotAccurate) {
  const HostArray exact = gaussian(DType::f64, 1, 100, 4);
  HostArray y(DType::f16, exact.view());
  EXPECT_TRUE(measure_accuracy(y, exact, {}).kept());
  y.set(0, 99, std::nan(""));
  EXPECT_FALSE(measure_accuracy(y, exact, {}).kept());
}

TEST(Harness, NoticesOneWrongCode) {
  MatrixData data = random_matrix_data({8, 256}, 5);
  const QuantizedMatrix matrix = data.matrix();
  data.codes[77] ^= 8;
  const PackedMatrix other = pack(data.matrix(), Device("cpu"));
  const Verdict lossless = check_lossless(matrix, other);
  EXPECT_EQ(lossless.outcome, Outcome::failed);
  EXPECT_EQ(lossless.figure, 1);
  EXPECT_EQ(check_accuracy(matrix, other, {}).outcome, Outcome::failed);
}

TEST(Harness, SkipsWhatIsNotPromised) {
  const QuantizedMatrix matrix = random_matrix({8, 255}, 6);
  const PackedMatrix packed = pack(matrix, Device("cpu"));
  EXPECT_EQ(check_accuracy(matrix, packed, {}).outcome, Outcome::skipped);
  EXPECT_EQ(check_rows_independent(packed, {9}).outcome, Outcome::skipped);
}

TEST(Harness, NoticesAWriteBetweenRows) {
  const HostArray values = gaussian(DType::f32, 3, 4, 7);
  const DeviceArray array(Device("cpu"), values, {.row_stride = -5, .offset = 1});
  EXPECT_TRUE(HostArray(DType::f32, array.view()) == values);
  EXPECT_EQ(array.damaged_bytes_around(), 0);
  View wider = array.view();
  wider.columns = 5;
  convert(HostArray(DType::f32, 3, 5).view(), wider);
  EXPECT_EQ(array.damaged_bytes_around(), 3 * 4);
}

TEST(Harness, CountsWhatIsNotFinite) {
  HostArray array(DType::f16, 300, 301);
  EXPECT_EQ(array.count_not_finite(), 0);
  array.set(0, 0, NAN);
  array.set(299, 7, -INFINITY);
  array.set(299, 300, 1e5);
  EXPECT_EQ(array.count_not_finite(1), 0);
  EXPECT_EQ(array.count_not_finite(299), 2);
  EXPECT_EQ(array.count_not_finite(), 3);
}

}  // namespace
}  // namespace nybble::harness
