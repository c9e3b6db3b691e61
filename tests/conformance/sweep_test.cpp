// Shapes, formats and options, against float64.
#include <algorithm>

#include "conformance/product.hpp"

namespace nybble::conformance {
namespace {

// One fault tends to fail many cases, and the first few tell all that the rest would.
bool enough_failures() {
  return testing::UnitTest::GetInstance()->current_test_info()->result()->total_part_count() >= 4;
}

// On a multiple of a tile, just beside one, or anywhere.
int64_t draw_size(Random& random, int64_t limit) {
  const auto tile = std::min(limit, random.pick<int64_t>({1, 8, 16, 64, 128}));
  const int64_t beside = random.one_in(3) ? random.pick({-1, 1}) : 0;
  return std::max<int64_t>(1, tile * random.between(1, limit / tile) + beside);
}

MatrixFormat draw_format(Random& random) {
  // Kernels share out a tiny, a square, a deep and a wide matrix differently.
  using Limits = std::pair<int64_t, int64_t>;
  const auto [max_n, max_k] = random.pick<Limits>({{20, 40}, {150, 700}, {300, 1500}, {40, 9000}, {3000, 300}});
  return {.n = draw_size(random, max_n),
          .k = draw_size(random, max_k),
          .group_size = random.pick(group_sizes),
          .scale_type = random.pick(kernel_types),
          .zero_points = random.one_in(2),
          .signed_codes = random.one_in(4),
          .act_order = random.one_in(5)};
}

MatrixFormat widened(MatrixFormat format, Random& random) {
  format.code_bits = random.pick({5, 6, 8, 8});
  if (format.code_bits == 5) format.group_size = (format.group_size + 31) / 32 * 32;
  if (format.zero_points || format.signed_codes) return format;
  format.levels =
      random.pick({Levels::integers, Levels::offsets, format.code_bits == 8 ? Levels::float8 : Levels::integers});
  return format;
}

enum class Use { input, output };

Placement draw_placement(Random& random, int64_t columns, Use use) {
  const int64_t aligned = (columns + 7) / 8 * 8;
  const int64_t overlapping = use == Use::input ? random.pick<int64_t>({0, 0, 1, 8}) : columns;
  return {.row_stride = random.pick<int64_t>(
              {columns, columns, aligned, aligned + 64, -aligned, columns + 1, -columns - 3, overlapping}),
          .offset = random.pick({0, 0, 0, 0, 8, 1, 2, 4}),
          .guard_bytes = random.pick({0, 256})};
}

Call draw_call(Random& random, const MatrixFormat& format) {
  const DType x_type = random.pick({DType::f16, DType::f16, DType::bf16, DType::bf16, DType::f32});
  const Addend c = random.pick({Addend::none, Addend::separate, Addend::y_itself});
  return {.kind = {.m = random.between(0, random.pick({8, 17, 70, 70, 300})),
                   .x_type = x_type,
                   .y_type = random.one_in(2) ? x_type : random.pick(kernel_types),
                   .batch_invariant = random.one_in(5)},
          .x_place = draw_placement(random, format.k, Use::input),
          .y_place = draw_placement(random, format.n, Use::output),
          .alpha = random.pick({1.0F, 1.0F, -0.75F, 3.3F}),
          .beta = c == Addend::none ? 0 : random.pick({1.0F, -0.6F, 2.0F, 0.0F}),
          .c = c,
          .c_type = random.pick(kernel_types),
          .c_place = draw_placement(random, format.n, Use::input),
          .bias_type = random.one_in(2) ? std::optional(random.pick(kernel_types)) : std::nullopt,
          .bias_place = draw_placement(random, format.n, Use::input),
          .scratch = random.one_in(2),
          .overlap_launches = !random.one_in(4),
          .seed = random.bits()};
}

void sweep(const Target& target, uint64_t seed, int cases) {
  for (int i = 0; i < cases && !enough_failures(); ++i) {
    Random random(seed, i);
    const MatrixFormat format = i % 3 == 2 ? widened(draw_format(random), random) : draw_format(random);
    EXPECT_TRUE(computes(target, format, draw_call(random, format)));
  }
}

CONFORMANCE_SUITE(Sweep, every_kernel());
CONFORMANCE_SUITE(LargeSweep, every_kernel());

// The combinations that kernels have separate code for, none left to chance.
TEST_P(Sweep, EveryGroupSizeAndType) {
  Random random(1);
  for (const int64_t group_size : group_sizes) {
    for (const DType type : kernel_types) {
      for (const bool zero_points : {false, true}) {
        for (const int64_t m : {random.between(1, 8), random.between(9, 16), random.between(17, 80)}) {
          const MatrixFormat format{40, 1160, group_size, random.pick(kernel_types), zero_points};
          EXPECT_TRUE(computes(target(), format, {.kind = {m, type, type, m > 16}, .seed = random.bits()}));
          if (enough_failures()) return;
        }
      }
    }
  }
}

TEST_P(Sweep, EveryBatchSize) {
  const QuantizedMatrix matrix = random_matrix({.n = 35, .k = 392, .zero_points = true}, 2);
  const PackedMatrix packed = target().pack(matrix);
  for (int64_t m = 0; m <= 34 && !enough_failures(); ++m) {
    EXPECT_TRUE(computes(matrix, packed, {.kind = {m}, .beta = 1, .c = Addend::y_itself, .bias_type = DType::f16}));
  }
}

// With alpha = 0 only c and the bias remain.
TEST_P(Sweep, AlphaZero) {
  EXPECT_TRUE(computes(target(), {.n = 33, .k = 200},
                       {.kind = {3}, .alpha = 0, .beta = 2, .c = Addend::separate, .bias_type = DType::bf16}));
}

// More CTAs than a GPU runs at once.
TEST_P(Sweep, WideMatrix) {
  EXPECT_TRUE(computes(target(), {.n = 35011, .k = 136, .group_size = 64}, {.kind = {3}, .bias_type = DType::f16}));
}

TEST_P(Sweep, RandomCases) { sweep(target(), 3, 200); }

TEST_P(LargeSweep, RandomCases) { sweep(target(), 4, 300); }

TEST_P(LargeSweep, WideMatrices) {
  EXPECT_TRUE(computes(target(), {.n = 70001, .k = 264, .group_size = 32, .zero_points = true, .act_order = true},
                       {.kind = {2, DType::f32, DType::f32}, .beta = 1, .c = Addend::y_itself}));
  EXPECT_TRUE(computes(target(), {.n = 151936, .k = 128}, {.kind = {9, DType::bf16, DType::bf16}}));
  EXPECT_TRUE(computes(target(), {.n = 40000, .k = 264, .group_size = 32}, {.kind = {50, DType::bf16, DType::bf16}}));
}

}  // namespace
}  // namespace nybble::conformance
