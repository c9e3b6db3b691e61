// Views, and conversions between their types.
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>
#include <set>
#include <vector>

#include "core/refusal.hpp"
#include "harness/random.hpp"

namespace nybble::test {
namespace {

constexpr double infinity = std::numeric_limits<double>::infinity();

// A 16-bit type by its definition.
struct Half {
  int infinity_bits() const { return 0x7fff >> mantissa_bits << mantissa_bits; }

  // Reads the exponent of infinity as an ordinary one, which is what rounding does.
  double magnitude(int bits) const {
    const int exponent = (bits & 0x7fff) >> mantissa_bits;
    const int mantissa = bits % (1 << mantissa_bits) + (exponent == 0 ? 0 : 1 << mantissa_bits);
    const int bias = (1 << (14 - mantissa_bits)) - 1;
    return std::ldexp(mantissa, std::max(exponent, 1) - bias - mantissa_bits);
  }

  DType dtype;
  int mantissa_bits;
};

constexpr std::initializer_list<Half> halves = {{DType::f16, 10}, {DType::bf16, 7}};

template <class Real>
constexpr DType dtype_of = sizeof(Real) == 4 ? DType::f32 : DType::f64;

template <class Real>
int narrow(Real value, DType dtype) {
  uint16_t bits = 0;
  convert({&value, dtype_of<Real>, 1, 1}, {&bits, dtype, 1, 1});
  return bits;
}

// Each value, each midpoint, and the nearest numbers on either side of it.
template <class Real>
void expect_rounding_to_nearest_even(const Half& half) {
  for (int below = 0; below < half.infinity_bits(); ++below) {
    const auto middle = static_cast<Real>((half.magnitude(below) + half.magnitude(below + 1)) / 2);
    for (const auto& [value, bits] :
         {std::pair(static_cast<Real>(half.magnitude(below)), below), std::pair(std::nextafter(middle, Real{0}), below),
          std::pair(middle, below + below % 2),
          std::pair(std::nextafter(middle, static_cast<Real>(infinity)), below + 1)}) {
      ASSERT_EQ(narrow(value, half.dtype), bits) << value;
      ASSERT_EQ(narrow(-value, half.dtype), bits | 0x8000) << -value;
    }
  }
  using Limits = std::numeric_limits<Real>;
  EXPECT_EQ(narrow(Limits::max(), half.dtype), half.infinity_bits());
  EXPECT_EQ(narrow(-Limits::infinity(), half.dtype), half.infinity_bits() | 0x8000);
  EXPECT_EQ(narrow(-Limits::denorm_min(), half.dtype), 0x8000);
  EXPECT_GT(narrow(Limits::quiet_NaN(), half.dtype) & 0x7fff, half.infinity_bits());
}

TEST(Convert, WidensEvery16BitValueExactly) {
  std::vector<uint16_t> all(1 << 16);
  std::iota(all.begin(), all.end(), 0);
  for (const Half& half : halves) {
    std::vector<double> wide(all.size());
    convert({all.data(), half.dtype, 256, 256}, {wide.data(), DType::f64, 256, 256});
    for (const int bits : all) {
      const int beyond = (bits & 0x7fff) - half.infinity_bits();
      ASSERT_EQ(std::isnan(wide[bits]), beyond > 0) << bits;
      if (beyond > 0) continue;
      ASSERT_EQ(std::abs(wide[bits]), beyond == 0 ? infinity : half.magnitude(bits)) << bits;
      ASSERT_EQ(std::signbit(wide[bits]), bits >= 0x8000) << bits;
    }
  }
}

TEST(Convert, RoundsF32ToNearestEven) {
  for (const Half& half : halves) expect_rounding_to_nearest_even<float>(half);
}

TEST(Convert, RoundsF64OnlyOnce) {
  for (const Half& half : halves) expect_rounding_to_nearest_even<double>(half);
}

TEST(Convert, KeepsANanWhosePayloadIsCutOff) {
  for (const Half& half : halves) {
    EXPECT_GT(narrow(std::bit_cast<float>(0x7f800001), half.dtype) & 0x7fff, half.infinity_bits());
  }
}

TEST(Convert, RoundsToE4m3AndStopsAtItsEnd) {
  const auto narrow = [](double value) {
    uint8_t bits = 0;
    convert({&value, DType::f64, 1, 1}, {&bits, DType::e4m3, 1, 1});
    return bits;
  };
  const auto magnitude = [](int bits) { return std::ldexp(bits % 8 + (bits < 8 ? 0 : 8), std::max(bits / 8, 1) - 10); };
  for (uint8_t bits = 0; bits < 0x7f; ++bits) {
    double value = 0;
    convert({&bits, DType::e4m3, 1, 1}, {&value, DType::f64, 1, 1});
    EXPECT_EQ(value, magnitude(bits));
    EXPECT_EQ(narrow(-value), bits | 0x80);
    const double middle = (value + magnitude(bits + 1)) / 2;
    EXPECT_EQ(narrow(middle), bits + bits % 2);
    EXPECT_EQ(narrow(std::nextafter(middle, 0)), bits);
    EXPECT_EQ(narrow(std::nextafter(middle, infinity)), std::min(bits + 1, 0x7e));
  }
  EXPECT_EQ(narrow(1e300), 0x7e);
  EXPECT_EQ(narrow(infinity), 0x7f);
  EXPECT_EQ(narrow(std::nan("")), 0x7f);
}

TEST(Views, FollowStridesAndOffsets) {
  const std::vector<float> from{0, 1, 2, 3, 4, 5, 6};
  std::vector<double> to(6, -1);
  convert({from.data(), DType::f32, 2, 2, -4, 5 * sizeof(float)}, {to.data(), DType::f64, 2, 2, 3});
  EXPECT_EQ(to, (std::vector<double>{5, 6, -1, 1, 2, -1}));
  convert({from.data(), DType::f32, 3, 2, 0}, {to.data(), DType::f64, 3, 2});
  EXPECT_EQ(to, (std::vector<double>{0, 1, 0, 1, 0, 1}));
}

TEST(Views, OfOneRowIgnoreTheirStride) {
  const float from = 3;
  double to = 0;
  convert({&from, DType::f32, 1, 1, INT64_MAX}, {&to, DType::f64, 1, 1, 0});
  EXPECT_EQ(to, 3);
}

TEST(Views, MayBeEmptyAndNull) {
  EXPECT_NO_THROW(convert({nullptr, DType::f32, 0, 5}, {nullptr, DType::f16, 0, 5}));
  EXPECT_NO_THROW(convert({nullptr, DType::f32, 5, 0}, {nullptr, DType::f16, 5, 0}));
}

std::set<int64_t> bytes_of(const View& view) {
  std::set<int64_t> bytes;
  const auto size = static_cast<int64_t>(size_of(view.dtype));
  for (int64_t row = 0; row < view.rows; ++row) {
    const int64_t first = static_cast<int64_t>(view.offset) + row * view.row_stride * size;
    for (int64_t at = 0; at < view.columns * size; ++at) bytes.insert(first + at);
  }
  return bytes;
}

TEST(Views, OverlapExactlyWhenTheyShareAByte) {
  std::vector<float> memory(256);
  harness::Random random(1);
  for (int trial = 0; trial < 5000; ++trial) {
    const int64_t rows = random.between(1, 5);
    const int64_t columns = random.between(1, 4);
    const auto draw = [&](int64_t least_stride) {
      const DType dtype = random.pick({DType::f16, DType::f32});
      const int64_t stride = random.between(least_stride, 12) * random.pick({-1, 1});
      return View{memory.data(), dtype, rows, columns, stride, 400 + random.between(0, 15) * size_of(dtype)};
    };
    const View from = draw(0);
    const View to = draw(columns);
    const std::set<int64_t> written = bytes_of(to);
    const bool shared = std::ranges::any_of(bytes_of(from), [&](int64_t at) { return written.contains(at); });
    ASSERT_EQ(static_cast<bool>(refuses([&] { convert(from, to); }, "overlaps")), shared) << "trial " << trial;
  }
}

}  // namespace
}  // namespace nybble::test
