// QuantizedMatrix: its arrays, its weights, its slices and joins, and the float64 reference.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "core/refusal.hpp"
#include "harness/checks.hpp"
#include "harness/random.hpp"
#include "harness/random_matrix.hpp"

namespace nybble::test {
namespace {

using namespace harness;

HostArray weights_of(const QuantizedMatrix& matrix) {
  HostArray weights(DType::f32, matrix.n(), matrix.k());
  matrix.dequantize(weights.view());
  return weights;
}

HostArray block_of(const HostArray& weights, int64_t row, int64_t rows, int64_t column, int64_t columns) {
  return {DType::f32, {weights.row(row).data(), DType::f32, rows, columns, weights.columns(), column * sizeof(float)}};
}

float subscale_by_definition(SubscaleType type, int byte) {
  if (type == SubscaleType::int8) return static_cast<float>(byte < 128 ? byte : byte - 256);
  if (type == SubscaleType::e8m0) return std::ldexp(1.0F, byte - 127);
  const int exponent = byte / 8 % 16;
  const float magnitude =
      std::ldexp(static_cast<float>(byte % 8 + (exponent == 0 ? 0 : 8)), std::max(exponent, 1) - 10);
  return byte % 128 == 127 ? NAN : byte < 128 ? magnitude : -magnitude;
}

// From the description of the arrays in matrix.h, sharing no code with the library.
HostArray weights_by_definition(const MatrixData& data) {
  const MatrixFormat& format = data.format;
  const int64_t groups = data.arrays().groups;
  const auto nibble = [&](const std::vector<uint8_t>& bytes, int64_t per_row, int64_t row, int64_t column) {
    const int byte = bytes[row * ((per_row + 1) / 2) + column / 2];
    const int value = column % 2 == 0 ? byte % 16 : byte / 16;
    return format.signed_codes && value >= 8 ? value - 16 : value;
  };
  const auto refined = [&](const HostArray& shared, const std::vector<uint8_t>& own, int64_t row, int64_t group) {
    const auto value =
        static_cast<float>(shared.get(row, format.scale_span == whole_row ? 0 : group / format.scale_span));
    if (own.empty()) return value;
    const float subscale = subscale_by_definition(format.subscale_type, own[row * groups + group]);
    return format.scales_divide ? subscale / value : subscale * value;
  };
  const auto weight = [&](int64_t row, int64_t group, int code) {
    const float scale = refined(data.scales, data.subscales, row, group);
    if (format.levels == Levels::table) return scale * data.table[code];
    if (format.levels == Levels::integers) {
      const int zero = format.zero_points ? nibble(data.zeros, groups, row, group) : format.signed_codes ? 0 : 8;
      return scale * static_cast<float>(code - zero);
    }
    const float offset = refined(data.offsets, data.suboffsets, row, group);
    return scale * static_cast<float>(code) + (format.levels == Levels::offsets ? offset : -scale * offset);
  };
  HostArray weights(DType::f32, format.n, format.k);
  for (int64_t input = 0; input < format.k; ++input) {
    int64_t group = format.group_size == whole_row ? 0 : input / format.group_size;
    if (format.act_order) group = data.group_index[input];
    for (int64_t row = 0; row < format.n; ++row) {
      weights.set(row, input, weight(row, group, nibble(data.codes, format.k, row, input)));
    }
  }
  return weights;
}

MatrixFormat draw_format(Random& random, Levels levels) {
  const bool has_subscales = levels != Levels::float_zeros && random.one_in(2);
  return {.n = random.between(1, 9),
          .k = random.between(1, 200),
          .group_size = random.pick<int64_t>({16, 32, 48, 128, whole_row}),
          .scale_type = random.pick({DType::f16, DType::bf16, DType::f32}),
          .zero_points = levels == Levels::integers && random.one_in(2),
          .signed_codes = levels == Levels::integers && random.one_in(2),
          .act_order = random.one_in(3),
          .levels = levels,
          .subscale_type = has_subscales ? random.pick({SubscaleType::int8, SubscaleType::e4m3, SubscaleType::e8m0})
                                         : SubscaleType::none,
          .scale_span = has_subscales ? random.pick<int64_t>({1, 2, 3, 8, whole_row}) : 1,
          .scales_divide = has_subscales && random.one_in(3)};
}

MatrixFormat draw_format(Random& random) {
  return draw_format(
      random, random.pick({Levels::integers, Levels::integers, Levels::float_zeros, Levels::offsets, Levels::table}));
}

TEST(Matrix, DecodesAWorkedExample) {
  const std::array<uint8_t, 4> codes{0x10, 0x0f, 0x87, 0x02};
  const std::array<float, 2> scales{2, -0.5};
  const std::array<uint8_t, 2> zeros{0x01, 0x0e};
  Arrays arrays{.n = 2, .k = 3, .scale_type = DType::f32, .codes = codes.data(), .scales = scales.data()};
  const auto weights = [&] { return weights_of(QuantizedMatrix(arrays)).values(); };
  EXPECT_EQ(weights(), (std::vector<double>{-16, -14, 14, 0.5, 0, 3}));
  arrays.signed_codes = true;
  EXPECT_EQ(weights(), (std::vector<double>{0, 2, -2, -3.5, 4, -1}));
  arrays.zeros = zeros.data();
  EXPECT_EQ(weights(), (std::vector<double>{-2, 0, -4, -4.5, 3, -2}));
  arrays.signed_codes = false;
  EXPECT_EQ(weights(), (std::vector<double>{-2, 0, 28, 3.5, 3, 6}));
}

TEST(Matrix, DecodesEveryFormatAndSurvivesItsOwnArrays) {
  Random random(1);
  for (int trial = 0; trial < 600; ++trial) {
    const MatrixData data = random_matrix_data(draw_format(random), trial);
    const QuantizedMatrix matrix = data.matrix();
    ASSERT_TRUE(weights_of(matrix) == weights_by_definition(data)) << describe(data.format);
    ASSERT_TRUE(same_matrix(QuantizedMatrix(matrix.arrays()), matrix)) << describe(data.format);
  }
}

TEST(Matrix, DecodesEverySubscale) {
  for (const SubscaleType type : {SubscaleType::int8, SubscaleType::e4m3, SubscaleType::e8m0}) {
    MatrixData data = random_matrix_data({.n = 256, .k = 1, .subscale_type = type}, 1);
    data.scales.fill(1);
    for (int byte = 0; byte < 256; ++byte) std::tie(data.codes[byte], data.subscales[byte]) = std::pair(9, byte);
    const HostArray weights = weights_of(data.matrix());
    for (int byte = 0; byte < 256; ++byte) {
      const double expected = subscale_by_definition(type, byte);
      EXPECT_TRUE(std::isnan(expected) ? std::isnan(weights.get(byte, 0)) : weights.get(byte, 0) == expected) << byte;
    }
  }
  EXPECT_EQ(subscale_by_definition(SubscaleType::e4m3, 0x7e), 448);
  EXPECT_EQ(subscale_by_definition(SubscaleType::e4m3, 0x01), 0x1p-9);
}

// MatMulNBits pads each row to whole blocks, even where K is less than one.
TEST(Matrix, TakesOnnxArraysAsTheyAre) {
  std::array<uint8_t, 32> codes{};
  codes.fill(0xff);
  codes[0] = 0x21;
  codes[16] = 0x09;
  const std::array<float, 2> scales{2, -0.5};
  const std::array<float, 2> zeros{0.5, 8};
  Arrays arrays{.n = 2,
                .k = 2,
                .group_size = 32,
                .scale_type = DType::f32,
                .codes = codes.data(),
                .scales = scales.data(),
                .code_row_stride = 16};
  EXPECT_EQ(weights_of(QuantizedMatrix(arrays)).values(), (std::vector<double>{-14, -12, -0.5, 4}));
  arrays.float_zeros = zeros.data();
  EXPECT_EQ(weights_of(QuantizedMatrix(arrays)).values(), (std::vector<double>{1, 3, -0.5, 4}));
}

TEST(Matrix, CopiesUnalignedArraysAndGivesThemBack) {
  const MatrixData data = random_matrix_data({3, 64, 16, DType::f32, true, true, true}, 2);
  std::vector<std::byte> shifted_scales(1 + data.scales.bytes().size());
  std::ranges::copy(data.scales.bytes(), shifted_scales.begin() + 1);
  Arrays given = data.arrays();
  given.scales = &shifted_scales[1];
  const QuantizedMatrix matrix(given);
  std::ranges::fill(shifted_scales, std::byte{0});

  const Arrays own = matrix.arrays();
  EXPECT_EQ(std::tuple(own.n, own.k, own.group_size, own.groups, own.signed_codes), std::tuple(3, 64, 16, 4, true));
  EXPECT_TRUE(std::equal(data.codes.begin(), data.codes.end(), own.codes));
  EXPECT_TRUE(std::equal(data.zeros.begin(), data.zeros.end(), own.zeros));
  EXPECT_TRUE(std::equal(data.group_index.begin(), data.group_index.end(), own.group_index));
  EXPECT_TRUE(HostArray(DType::f32, {own.scales, own.scale_type, 3, 4}) == data.scales);
}

TEST(Matrix, DropsAnIndexThatSaysNothing) {
  MatrixData data = random_matrix_data({2, 80, 32}, 3);
  const QuantizedMatrix plain = data.matrix();
  for (int32_t input = 0; input < 80; ++input) data.group_index.push_back(input / 32);
  EXPECT_TRUE(same_matrix(data.matrix(), plain));
}

TEST(Matrix, DropsGroupsThatNoInputUses) {
  MatrixData data = random_matrix_data({2, 80, 16, DType::f16, true, false, true}, 4);
  for (int32_t& group : data.group_index) group = group % 2 == 0 ? 4 : 1;
  EXPECT_EQ(data.matrix().arrays().groups, 2);
  EXPECT_TRUE(weights_of(data.matrix()) == weights_by_definition(data));
}

TEST(Matrix, CallsALoneGroupTheWholeRow) {
  for (const int64_t size : {50, 64}) EXPECT_EQ(random_matrix({2, 50, size}, 5).arrays().group_size, whole_row);
}

TEST(Matrix, RefusesBadArrays) {
  MatrixData data = random_matrix_data({2, 64, 32}, 6);
  const auto with = [&](auto field, auto value) {
    Arrays arrays = data.arrays();
    arrays.*field = value;
    return [arrays] { QuantizedMatrix{arrays}; };
  };
  EXPECT_TRUE(refuses(with(&Arrays::n, 0), "n is 0"));
  EXPECT_TRUE(refuses(with(&Arrays::k, -3), "k is -3"));
  EXPECT_TRUE(refuses(with(&Arrays::n, INT64_MAX), "from 1 to 2^30"));
  EXPECT_TRUE(refuses(with(&Arrays::group_size, 24), "the group size is 24; it must be a multiple of 16"));
  EXPECT_TRUE(refuses(with(&Arrays::group_size, -1), "the group size is -1"));
  EXPECT_TRUE(refuses(with(&Arrays::groups, 3), "groups is 3"));
  EXPECT_TRUE(refuses(with(&Arrays::scale_type, DType::f64), "the scales have dtype"));
  EXPECT_TRUE(refuses(with(&Arrays::codes, nullptr), "the codes are null"));
  EXPECT_TRUE(refuses(with(&Arrays::scales, nullptr), "the scales are null"));
  for (const int32_t group : {-1, 2}) {
    data.group_index.assign(64, 0);
    data.group_index[9] = group;
    EXPECT_TRUE(refuses([&] { data.matrix(); }, "the group index of input 9"));
  }
}

TEST(Matrix, RefusesArraysThatDoNotGoTogether) {
  MatrixData data = random_matrix_data({.n = 2, .k = 64, .group_size = 32, .levels = Levels::table}, 6);
  const auto with = [&](auto field, auto value) {
    Arrays arrays = data.arrays();
    arrays.*field = value;
    return [arrays] { QuantizedMatrix{arrays}; };
  };
  const uint8_t* bytes = data.codes.data();
  EXPECT_TRUE(refuses(with(&Arrays::zeros, bytes), "at most one"));
  EXPECT_TRUE(refuses(with(&Arrays::signed_codes, true), "must be unsigned"));
  EXPECT_TRUE(refuses(with(&Arrays::subscales, bytes), "both or neither"));
  EXPECT_TRUE(refuses(with(&Arrays::suboffsets, bytes), "the suboffsets are given"));
  EXPECT_TRUE(refuses(with(&Arrays::scale_span, 2), "there are no subscales"));
  EXPECT_TRUE(refuses(with(&Arrays::code_row_stride, 31), "at least the 32 bytes"));
  data.table[3] = INFINITY;
  EXPECT_TRUE(refuses([&] { data.matrix(); }, "the table holds inf"));

  data = random_matrix_data({.n = 2, .k = 64, .levels = Levels::offsets, .subscale_type = SubscaleType::int8}, 6);
  EXPECT_TRUE(refuses(with(&Arrays::suboffsets, nullptr), "the suboffsets are null"));
  EXPECT_TRUE(refuses(with(&Arrays::subscale_type, SubscaleType{4}), "the subscales have type 4"));
  EXPECT_TRUE(refuses(with(&Arrays::scale_span, -1), "the scale span is -1"));
}

TEST(Slices, HoldTheSameWeights) {
  Random random(7);
  for (int trial = 0; trial < 900; ++trial) {
    const MatrixFormat format = draw_format(random);
    const QuantizedMatrix matrix = random_matrix(format, trial);
    const int64_t row = random.between(0, format.n - 1);
    const int64_t rows = random.between(1, format.n - row);
    const int64_t column = random.between(0, format.k - 1);
    const int64_t columns = random.between(1, format.k - column);
    const QuantizedMatrix slice = matrix.slice_k(column, column + columns).slice_n(row, row + rows);
    SCOPED_TRACE(describe(format) + ", trial " + std::to_string(trial));
    ASSERT_TRUE(weights_of(slice) == block_of(weights_of(matrix), row, rows, column, columns));
    ASSERT_TRUE(same_matrix(QuantizedMatrix(slice.arrays()), slice));
  }
}

TEST(Slices, AtGroupBoundariesNeedNoIndex) {
  const QuantizedMatrix slice = random_matrix({2, 200, 32}, 8).slice_k(64, 170);
  EXPECT_EQ(slice.arrays().group_index, nullptr);
  EXPECT_EQ(slice.arrays().group_size, 32);
  EXPECT_EQ(slice.arrays().groups, 4);
}

TEST(Slices, ShareScalesAsFarAsTheyCan) {
  const QuantizedMatrix matrix =
      random_matrix({.n = 2, .k = 1024, .group_size = 32, .subscale_type = SubscaleType::int8, .scale_span = 8}, 8);
  EXPECT_EQ(matrix.slice_k(256, 900).arrays().scale_span, 8);
  EXPECT_EQ(matrix.slice_k(128, 900).arrays().scale_span, 4);
  EXPECT_EQ(matrix.slice_k(32, 900).arrays().scale_span, 1);
}

TEST(Slices, MustLieWithinTheMatrix) {
  const QuantizedMatrix matrix = random_matrix({4, 64}, 9);
  EXPECT_TRUE(refuses([&] { matrix.slice_n(-1, 2); }, "the slice of N runs from -1 to 2"));
  EXPECT_TRUE(refuses([&] { matrix.slice_n(2, 2); }, "not be empty"));
  EXPECT_TRUE(refuses([&] { matrix.slice_k(0, 65); }, "within 0 to 64"));
}

TEST(Joins, UndoSlices) {
  const QuantizedMatrix matrix = random_matrix({9, 99, 32, DType::bf16, true, true, true}, 10);
  EXPECT_TRUE(same_matrix(join({matrix.slice_n(0, 1), matrix.slice_n(1, 6), matrix.slice_n(6, 9)}), matrix));
}

TEST(Joins, OfUnlikePartsChangeNoWeight) {
  Random random(11);
  for (int trial = 0; trial < 600; ++trial) {
    const MatrixFormat top = draw_format(random);
    MatrixFormat bottom = draw_format(random, top.levels == Levels::float_zeros ? Levels::offsets : top.levels);
    bottom.k = top.k;
    bottom.group_size = top.group_size;
    const MatrixData first = random_matrix_data(top, trial);
    MatrixData second = random_matrix_data(bottom, trial + 1);
    second.group_index = first.group_index;
    const HostArray joined = weights_of(join({first.matrix(), second.matrix()}));
    SCOPED_TRACE(describe(top) + " over " + describe(bottom));
    ASSERT_TRUE(block_of(joined, 0, top.n, 0, top.k) == weights_of(first.matrix()));
    ASSERT_TRUE(block_of(joined, top.n, bottom.n, 0, top.k) == weights_of(second.matrix()));
  }
}

TEST(Joins, RefusePartsThatGroupTheirInputsDifferently) {
  const QuantizedMatrix first = random_matrix({2, 128, 32}, 12);
  const auto joining = [&](const MatrixFormat& second) { return [=] { join({first, random_matrix(second, 13)}); }; };
  EXPECT_TRUE(refuses(joining({2, 96, 32}), "part 1 has 96 inputs"));
  EXPECT_TRUE(refuses(joining({2, 128, 64}), "part 1 has groups of 64"));
  EXPECT_TRUE(refuses(joining({.n = 2, .k = 128, .group_size = 32, .act_order = true}), "act-order"));
  EXPECT_TRUE(refuses([] { join({}); }, "no parts"));
}

TEST(Joins, RefusePartsOfDifferentKinds) {
  MatrixData data = random_matrix_data({.n = 2, .k = 64, .levels = Levels::table}, 12);
  const QuantizedMatrix first = data.matrix();
  EXPECT_TRUE(refuses([&] { join({first, random_matrix({2, 64}, 13)}); }, "part 1 has integer zero points"));
  data.table[0] += 1;
  EXPECT_TRUE(refuses([&] { join({first, data.matrix()}); }, "different tables"));
}

TEST(Reference, IsTheOperationInFloat64) {
  const MatrixData data = random_matrix_data({5, 75, 16, DType::f16, true, false, true}, 14);
  const HostArray weights = weights_by_definition(data);
  const HostArray x = gaussian(DType::bf16, 3, 75, 15);
  const HostArray c = gaussian(DType::f64, 3, 5, 16);
  const HostArray bias = gaussian(DType::f16, 1, 5, 17);
  const HostArray y = c;  // NOLINT(performance-unnecessary-copy-initialization): written through its view
  reference_matmul(x.view(), data.matrix(), y.view(), {.alpha = 3, .beta = -2, .c = y.view(), .bias = bias.view()});
  for (int64_t m = 0; m < 3; ++m) {
    for (int64_t n = 0; n < 5; ++n) {
      double sum = 0;
      for (int64_t k = 0; k < 75; ++k) sum += x.get(m, k) * weights.get(n, k);
      EXPECT_NEAR(y.get(m, n), 3 * sum - 2 * c.get(m, n) + bias.get(0, n), 1e-13);
    }
  }
}

}  // namespace
}  // namespace nybble::test
