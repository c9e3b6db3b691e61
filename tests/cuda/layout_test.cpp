#include "cuda/layout/layout.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>

#include "cuda/layout/float4_words.hpp"
#include "cuda/layout/tail.hpp"

namespace nybble::impl::cuda {
namespace {

Format format_of(int64_t n, int64_t k, int64_t group_size, DType scale_type, bool has_zeros,
                 bool signed_codes = false) {
  return {n, k, group_size, count_groups(k, group_size), scale_type, signed_codes, has_zeros};
}

QuantizedMatrix random_matrix(const Format& format) {
  std::mt19937 random(static_cast<unsigned>(format.k));
  QuantizedMatrix matrix(format);
  for (HostBytes* bytes : {&matrix.codes, &matrix.zeros}) std::ranges::generate(*bytes, std::ref(random));
  for (HostBytes& plane : matrix.planes) std::ranges::generate(plane, std::ref(random));
  matrix.normalize();
  return matrix;
}

std::vector<std::byte> blob_of(const QuantizedMatrix& matrix, std::byte earlier_contents = {}) {
  std::vector<std::byte> blob(Layout(matrix.format).bytes(), earlier_contents);
  BlobWriter writer(blob.data());
  lay_out(matrix, writer, {});
  return blob;
}

// The A operand of mma.m16n8k16, and of each warp of wgmma, as the PTX manual gives it: elements a0 to a7 of a lane.
TEST(CudaLayout, WordsAreTensorCoreOperands) {
  const QuantizedMatrix matrix = random_matrix(format_of(64, 256, 128, DType::f16, false, true));
  const Layout layout(matrix.format);
  const std::vector<std::byte> blob = blob_of(matrix);
  for (int tile = 0; tile < 4; ++tile) {
    for (int step = 0; step < 16; ++step) {
      const std::byte* chunk = blob.data() + layout.chunk_offset(tile / 2, step / 8);
      for (int lane = 0; lane < 32; ++lane) {
        const auto word = load_unaligned<uint32_t>(chunk, Layout::word_index(tile % 2, step % 8, lane));
        for (int i = 0; i < 8; ++i) {
          const int operand_row = lane / 4 + (i == 2 || i == 3 || i >= 6 ? 8 : 0);
          const int row = operand_row % 8 * 2 + operand_row / 8;
          const int column = lane % 4 * 2 + i % 2 + (i >= 4 ? 8 : 0);
          const int code = static_cast<int>(word >> (i / 2 * 4 + i % 2 * 16) & 15);
          ASSERT_EQ(code, matrix.code(tile * 16 + row, step * 16 + column));
        }
      }
    }
  }
}

// A span of 0 is for no subscales.
Format with_family(Format format, Family family, int64_t span) {
  format.family = family;
  if (family != Family::zero_point) format.has_zeros = format.signed_codes = false;
  if (span != 0) std::tie(format.subscale, format.scale_span) = std::pair(Subscale::e4m3, span);
  return format;
}

void expect_arrays_back(Family family, int64_t span) {
  int variant = 0;
  for (const int64_t group_size :
       {int64_t{16}, int64_t{32}, int64_t{48}, int64_t{112}, int64_t{144}, int64_t{256}, whole_row}) {
    for (const auto& [n, k] : {std::pair{1, 1}, {33, 1001}, {70, 2048}}) {
      ++variant;
      const DType scale_type = variant % 5 < 2 ? DType::f32 : DType::bf16;
      const QuantizedMatrix matrix = random_matrix(
          with_family(format_of(n, k, group_size, scale_type, variant % 2 == 0, variant % 4 < 2), family, span));
      const std::vector<std::byte> blob = blob_of(matrix);
      EXPECT_EQ(blob, blob_of(matrix, std::byte{0xff})) << "padding is left unwritten";
      QuantizedMatrix back(matrix.format);
      read_layout(blob.data(), back, {});
      back.normalize();
      EXPECT_EQ(back.codes, matrix.codes);
      EXPECT_EQ(back.planes, matrix.planes);
      EXPECT_EQ(back.zeros, matrix.zeros);
    }
  }
}

TEST(CudaLayout, GivesTheArraysBack) {
  for (const Family family : {Family::zero_point, Family::offset, Family::table}) {
    for (const int64_t span : {0, 3, 8, 1000}) expect_arrays_back(family, span);
  }
}

TEST(CudaLayout, MovesEveryBitOfFloat4CodesToAPlaceOfItsOwn) {
  uint32_t places = 0;
  for (int bit = 0; bit < 32; ++bit) {
    places |= to_float4_word(1U << bit);
    EXPECT_EQ(from_float4_word(to_float4_word(1U << bit)), 1U << bit);
  }
  EXPECT_EQ(places, ~0U);
}

TEST(CudaLayout, FindsTheRunOfEveryStep) {
  for (const int steps : {1, 2, 3, 7, 8, 9, 40, 1023, (1 << 26) - 1, 1 << 26}) {
    for (const int first : {0, std::max(0, steps - 500), (1 << 26) - 500}) {
      for (int step = first; step < first + 1000; ++step) ASSERT_EQ(Runs(steps).index(step), step / steps) << steps;
    }
  }
}

// Rounding to bf16 typically loses 1.7e-3.
TEST(CudaLayout, BringsATableCloseTo16BitNumbers) {
  Format format = with_family(format_of(1, 64, 64, DType::f32, false), Family::table, 0);
  for (int code = 0; code < 16; ++code) format.table[code] = std::tan(static_cast<float>(code - 7) / 9);
  const auto lookups = load_unaligned<Lookups>(blob_of(random_matrix(format)).data() + Layout(format).lookups_offset());
  double error = 0;
  double norm = 0;
  for (int code = 0; code < 16; ++code) {
    error =
        std::hypot(error, bf16_to_float(float_to_bf16(lookups.levels[code])) * lookups.level_unit - format.table[code]);
    norm = std::hypot(norm, format.table[code]);
  }
  EXPECT_LT(error / norm, 1e-3);
}

TEST(CudaLayout, NotesEachRowsLargestFiniteScale) {
  QuantizedMatrix matrix(format_of(3, 48, 16, DType::f32, false));
  const float scales[] = {0.3F, -5, 1, 0, 0, 0, HUGE_VALF, 0x1p-100F, NAN};
  std::memcpy(matrix.planes[scale_plane].data(), scales, sizeof scales);
  const std::vector<std::byte> blob = blob_of(matrix);
  const std::byte* largest = blob.data() + Layout(matrix.format).scale_bounds_offset();
  EXPECT_EQ(load_unaligned<float>(largest, 0), 5);
  EXPECT_EQ(load_unaligned<float>(largest, 1), 0);
  EXPECT_EQ(load_unaligned<float>(largest, 2), 0x1p-100F);
}

TEST(CudaLayout, CallsScalesCloseWithinAFactorOf32) {
  const auto close = [](std::array<float, 3> last_row, bool has_zeros = false) {
    QuantizedMatrix matrix(format_of(2, 48, 16, DType::f16, has_zeros));
    for (int i = 0; i < 6; ++i) {
      store_unaligned(matrix.planes[scale_plane].data(), i, float_to_f16(i < 3 ? 1000 : last_row[i - 3]));
    }
    return has_close_scales(matrix);
  };
  EXPECT_TRUE(close({-1, 0, 0x1p-5F}));
  EXPECT_TRUE(close({0, 0, 0}));
  EXPECT_FALSE(close({1, 1, -0x1.ffcp-6F}));
  EXPECT_FALSE(close({1, NAN, 1}));
  EXPECT_FALSE(close({HUGE_VALF, HUGE_VALF, HUGE_VALF}));
  EXPECT_FALSE(close({1, 1, 1}, true));
}

TEST(CudaLayout, HasAsManySlotsAsAnyChunkNeeds) {
  for (int64_t group_size = 16; group_size <= 1024; group_size += 16) {
    const Layout layout(format_of(1, group_size * 16, group_size, DType::f16, true));
    int needed = 0;
    for (int64_t first = 0; first < layout.columns; first += chunk_columns) {
      needed = std::max(needed, static_cast<int>((first + chunk_columns - 1) / group_size - first / group_size + 1));
    }
    EXPECT_EQ(layout.groups.slots, needed) << "groups of " << group_size;
    EXPECT_EQ(layout.chunk_bytes % copy_bytes, 0);
    EXPECT_LE(Layout(format_of(1, group_size * 16, group_size, DType::f32, true)).chunk_bytes, max_chunk_bytes(4));
  }
}

}  // namespace
}  // namespace nybble::impl::cuda
