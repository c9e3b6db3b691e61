// Weights with offsets, tables, subscales or wide codes.
#include <algorithm>

#include "conformance/families.hpp"
#include "harness/matrix_bytes.hpp"
#include "harness/named_formats.hpp"

namespace nybble::conformance {
namespace {

// Every weight is scale * subscale * 6, where 6 is the largest FP4.
QuantizedMatrix constant_fp4(MatrixFormat format, double scale, uint8_t subscale) {
  format.n = 24;
  format.k = 4096;
  MatrixData data = random_matrix_data(format, 0);
  std::ranges::fill(data.codes, 0x77);
  std::ranges::fill(data.subscales, subscale);
  data.scales.fill(scale);
  return data.matrix();
}

CONFORMANCE_SUITE(Families, every_kernel());

TEST_P(Families, MultiplyAtAnyShape) {
  Random random(1);
  for (MatrixFormat format : each_family(0, 0)) {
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
  for (const MatrixFormat& format : each_family(37, 1304)) {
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
  for (const MatrixFormat& format : each_family(128, 4608)) {
    const QuantizedMatrix matrix = random_matrix(format, 3);
    EXPECT_LE(100 * packed_bytes(matrix, device()), 112 * weight_bytes(matrix)) << describe(format);
  }
}

// An offset multiplies the sum of x, which then dwarfs the product. Where weights may be rounded, their errors add up
// in the same way, so the promise is held only of small batches.
TEST_P(Families, BearActivationsWithALargeMean) {
  for (const MatrixFormat& format : each_family(256, 1024)) {
    EXPECT_TRUE(computes(target(), format, {.kind = {17}, .x_values = {.mean = 30}}));
    const QuantizedMatrix matrix = random_matrix(format, 7);
    for (const DType type : kernel_types) {
      const HostArray x = gaussian(type, 8, matrix.k(), 7, {.mean = 30});
      const Accuracy accuracy = sample_accuracy(x, matrix, multiply(x, target().pack(matrix), type));
      EXPECT_LE(accuracy.error, accuracy.bound) << describe(format) << "; " << name_of(type);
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
  expect(constant_fp4(nvfp4.format, 1e-4, e4m3_448), 1, 1101);
  expect(constant_fp4(mxfp4.format, 1, 127 - 20), 1000, 23.4375);
}

// Each row has one subscale, and x picks out one code at a time.
TEST_P(Families, GiveEveryWeightOfNvfp4Exactly) {
  constexpr int codes = 16;
  MatrixData data = random_matrix_data(nvfp4.of_shape(256, codes), 0);
  data.scales.fill(1);
  for (size_t i = 0; i < data.codes.size(); ++i) data.codes[i] = 0x10 + 0x22 * (i % 8);
  for (int row = 0; row < 256; ++row) data.subscales[row] = row % 128 == 127 ? 0 : row;  // all but NaN
  const QuantizedMatrix matrix = data.matrix();
  for (const DType type : {DType::f16, DType::bf16}) {
    for (const int64_t m : {codes, 3 * codes}) {
      HostArray x(type, m, codes);
      x.fill(0);
      for (int64_t token = 0; token < m; ++token) x.set(token, token % codes, 1);
      const HostArray y = multiply(x, target().pack(matrix), type);
      for (int64_t i = 0; i < m * matrix.n(); ++i) {
        const int byte = data.subscales[i / m];
        const int exponent = byte % 128 / 8;
        const double subscale = std::ldexp(byte % 8 + (exponent > 0 ? 8 : 0), std::max(exponent, 1) - 10);
        ASSERT_EQ(y.get(i % m, i / m), (byte < 128 ? subscale : -subscale) * data.table[i % m % codes]) << i / m;
      }
    }
  }
}

TEST_P(Families, AreAccurate) {
  for (const MatrixFormat& format : each_family(256, 512)) {
    const QuantizedMatrix matrix = random_matrix(format, 4);
    const PackedMatrix packed = target().pack(matrix);
    for (const DType type : kernel_types) {
      for (const CallKind& kind : {CallKind{8, type, type}, {16, type, type}, {24, type, type, true}}) {
        EXPECT_TRUE(passes(check_accuracy(matrix, packed, kind))) << describe(format) << "; " << describe(kind);
      }
    }
  }
}

TEST_P(Families, KeepRowsApart) {
  for (const NamedFormat& named : {q4_k, mxfp4, nvfp4, q5_k, q6_k, int8, fp8}) {
    const PackedMatrix packed = target().pack(random_matrix(named.of_shape(40, 1100), 5));
    for (const CallKind& kind :
         {CallKind{8, DType::bf16, DType::f32}, {7, DType::f32, DType::f32}, {35, DType::f16, DType::f32, true}}) {
      EXPECT_TRUE(passes(check_rows_independent(packed, kind))) << named.name << "; " << describe(kind);
      EXPECT_TRUE(passes(check_nan_confined(packed, kind))) << named.name << "; " << describe(kind);
    }
  }
}

// A block of zeros has the smallest scale there is in MXFP4 files, and a scale of 0 in others.
TEST_P(Families, TakeRowsOfZeros) {
  for (const NamedFormat& named : {q4_k, mxfp4, nvfp4, q5_k, q6_k}) {
    MatrixData data = random_matrix_data(named.of_shape(20, 512), 6);
    std::ranges::fill(data.subscales, 0);
    std::ranges::fill(data.suboffsets, 0);
    for (const int64_t m : {1, 33}) {
      const HostArray y = multiply(gaussian(DType::f16, m, 512, 6), target().pack(data.matrix()), DType::f16);
      EXPECT_EQ(y.values(), std::vector<double>(m * 20, 0)) << named.name << ", M = " << m;
    }
  }
}

}  // namespace
}  // namespace nybble::conformance
