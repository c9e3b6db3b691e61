// Weights with offsets, tables or subscales.
#include <algorithm>

#include "conformance/product.hpp"
#include "harness/matrix_bytes.hpp"

namespace nybble::conformance {
namespace {

constexpr MatrixFormat q4_k{
    .group_size = 32, .levels = Levels::offsets, .subscale_type = SubscaleType::i8, .scale_span = 8};
constexpr MatrixFormat mxfp4{.group_size = 32,
                             .scale_type = DType::f32,
                             .levels = Levels::table,
                             .subscale_type = SubscaleType::e8m0,
                             .scale_span = whole_row};
constexpr MatrixFormat nvfp4{.group_size = 16,
                             .scale_type = DType::f32,
                             .levels = Levels::table,
                             .subscale_type = SubscaleType::e4m3,
                             .scale_span = whole_row};

// Those that files have, and one that only arrays can make.
std::vector<MatrixFormat> formats(int64_t n, int64_t k) {
  std::vector<MatrixFormat> all{
      q4_k,
      mxfp4,
      nvfp4,
      {.group_size = 32, .levels = Levels::offsets},                                                    // Q4_1
      {.group_size = 64, .scale_type = DType::bf16, .levels = Levels::offsets},                         // MLX
      {.group_size = 128, .levels = Levels::float_zeros},                                               // ONNX
      {.group_size = 32, .levels = Levels::table},                                                      // IQ4_NL
      {.group_size = 64, .scale_type = DType::f32, .levels = Levels::table},                            // NF4
      {.group_size = 32, .levels = Levels::table, .subscale_type = SubscaleType::i8, .scale_span = 8},  // IQ4_XS
      {.group_size = 48,
       .zero_points = true,
       .subscale_type = SubscaleType::e4m3,
       .scale_span = 3,
       .scales_divide = true}};
  for (MatrixFormat& format : all) std::tie(format.n, format.k) = std::pair(n, k);
  return all;
}

// Every weight is scale * subscale * 6, where 6 is the largest FP4.
QuantizedMatrix constant_fp4(MatrixFormat format, double scale, uint8_t subscale) {
  format.n = 24;
  format.k = 4096;
  MatrixData data = random_matrix_data(format, 0);
  data.table[7] = 6;
  std::ranges::fill(data.codes, 0x77);
  std::ranges::fill(data.subscales, subscale);
  data.scales.fill(scale);
  return data.matrix();
}

class Families : public TargetTest {
 protected:
  void SetUp() override {
    if (!runs_every_family(device())) GTEST_SKIP() << device().info().name << " takes only integer zero points";
  }
};
INSTANTIATE_TEST_SUITE_P(, Families, testing::ValuesIn(every_kernel()), testing::PrintToStringParamName());

TEST_P(Families, MultiplyAtAnyShape) {
  Random random(1);
  for (MatrixFormat format : formats(0, 0)) {
    for (const DType type : kernel_types) {
      for (const int64_t m : {random.between(1, 8), random.between(9, 16), random.between(17, 80)}) {
        format.n = random.between(1, 70);
        format.k = random.between(1, random.pick({40, 1300, 1300}));
        format.act_order = random.one_in(4);
        ASSERT_TRUE(computes(target(), format,
                             {.kind = {m, type, type, random.one_in(3)}, .bias_type = type, .seed = random.bits()}));
      }
    }
  }
}

TEST_P(Families, PackLosslesslyWholeAndInShards) {
  for (const MatrixFormat& format : formats(37, 1304)) {
    const QuantizedMatrix whole = random_matrix(format, 2);
    for (const QuantizedMatrix& matrix : {whole, whole.slice_k(96, 1000), whole.slice_k(333, 1304)}) {
      const PackedMatrix packed = target().pack(matrix);
      EXPECT_TRUE(passes(check_lossless(matrix, packed))) << describe(format);
      EXPECT_TRUE(computes(matrix, packed, {.kind = {3}})) << describe(format);
    }
  }
}

// K is a multiple of every group size, so that nothing is padding.
TEST_P(Families, AddAtMostTwelvePercent) {
  for (const MatrixFormat& format : formats(128, 4608)) {
    const QuantizedMatrix matrix = random_matrix(format, 3);
    EXPECT_LE(100 * packed_bytes(matrix, device()), 112 * weight_bytes(matrix)) << describe(format);
  }
}

// An offset multiplies the sum of x, which then dwarfs the product.
TEST_P(Families, BearActivationsWithALargeMean) {
  for (const MatrixFormat& format : formats(40, 2048)) {
    for (const int64_t m : {1, 17}) {
      EXPECT_TRUE(computes(target(), format, {.kind = {m}, .x_values = {.mean = 30}}));
    }
  }
}

TEST_P(Families, NeitherOverflowNorVanishOnTheWay) {
  const auto expect = [&](const QuantizedMatrix& matrix, double x, double y) {
    for (const int64_t m : {1, 16, 41}) {
      HostArray values(DType::f16, m, matrix.k());
      values.fill(x);
      EXPECT_EQ(multiply(values, target().pack(matrix), DType::f16).values(), std::vector(m * matrix.n(), y)) << m;
    }
  };
  constexpr uint8_t e4m3_448 = 0x7e;
  expect(constant_fp4(nvfp4, 1e-4, e4m3_448), 1, 1101);
  expect(constant_fp4(mxfp4, 1, 127 - 20), 1000, 23.4375);
}

CONFORMANCE_SUITE(FamilySupport, every_device());

TEST_P(FamilySupport, IsWholeOrRefusedByName) {
  for (const MatrixFormat& format : formats(8, 256)) {
    try {
      pack(random_matrix(format, 4), device());
      EXPECT_TRUE(runs_every_family(device())) << describe(format);
    } catch (const Error& error) {
      EXPECT_FALSE(runs_every_family(device())) << error.what();
      EXPECT_EQ(error.status(), NYBBLE_UNSUPPORTED) << error.what();
    }
  }
}

}  // namespace
}  // namespace nybble::conformance
