// The tensor-core kernels under plans that this GPU would not choose, as other GPUs and other shapes will.
#include <fmt/format.h>
#include <nybble/unstable.hpp>

#include <cmath>
#include <random>

#include "conformance/routed.hpp"
#include "harness/named_formats.hpp"

namespace nybble::conformance {
namespace {

CONFORMANCE_SUITE(CudaPlans, tensor_core_kernels());
CONFORMANCE_SUITE(CudaLargePlans, tensor_core_kernels());

// A short pipeline, so that it goes round many times, and small enough for any GPU.
std::string draw_gemv_plan(Random& random, const std::string& kernel, int split_k, int k_warps) {
  const bool in_scratch = kernel == "ampere" && split_k > 1;
  if (in_scratch) k_warps = 1;
  const int64_t cta_strips = random.between(1, 8 / k_warps);
  const int64_t stages = k_warps == 8 ? 1 : random.between(1, cta_strips > 4 ? 2 : 3);
  const int64_t depth = cta_strips * k_warps <= 2 && !in_scratch ? random.between(1, 2) : 1;
  return fmt::format(
      "{} split_k={} k_warps={} cta_strips={} stage_chunks={} stages={} window={} weight_warps={} x_warps={}", kernel,
      split_k, k_warps, cta_strips, k_warps * depth, stages, random.between(1, stages),
      kernel == "ampere" ? random.between(1, 4) : 1, random.between(1, 9 - cta_strips * k_warps));
}

// The order of sums is `split_k` and `k_warps`: every other setting must leave the bits alone.
TEST_P(CudaPlans, OfTheGemvAreAllRightAndAgreeWhereTheyAddAlike) {
  Random random(5);
  for (int split_k = 1; split_k <= 8; split_k *= 2) {
    for (int k_warps = 1; k_warps <= 8; k_warps *= 2) {
      for (int i = 0; i < 4; ++i) {
        // With nine chunks, a large cluster has warps with none.
        const int64_t k = i == 0 ? 1096 : random.between(100, 900) * 8;
        const QuantizedMatrix matrix =
            random_matrix({random.between(1, 400), k, random.pick<int64_t>({32, 48, 64, 128}), DType::bf16,
                           random.one_in(2), false, i == 3},
                          random.bits());
        const PackedMatrix packed = pack(matrix, device());
        const DType type = random.pick(kernel_types);
        const CallKind kind{random.between(1, 20), type, type};
        const std::string plans[] = {draw_gemv_plan(random, target().kernel, split_k, k_warps),
                                     draw_gemv_plan(random, target().kernel, split_k, k_warps)};
        const PackedMatrix first = unstable::force(packed, plans[0]);
        ASSERT_TRUE(computes(matrix, first, {.kind = kind, .bias_type = DType::f16}));

        const HostArray x = gaussian(type, kind.m, k, random.bits());
        ASSERT_TRUE(
            same_bits(multiply(x, first, DType::f32), multiply(x, unstable::force(packed, plans[1]), DType::f32)))
            << plans[0] << " against " << plans[1];
      }
    }
  }
}

struct GemmShape {
  int block_m;
  int warp_tiles;
  int most_warpgroups;
  bool takes_wide_codes = true;
};

std::vector<GemmShape> gemm_shapes(const Target& target, DType x_type) {
  const bool wgmma = target.kernel == "hopper";
  if (x_type == DType::f32) return {{wgmma ? 64 : 32, 1, wgmma ? 3 : 2}};
  if (!wgmma) return {{16, 1, 4, false}, {32, 1, 4}, {64, 1, 3, false}, {64, 2, 2}};
  return {{32, 1, 4},         {48, 1, 4, false},  {64, 1, 4},         {80, 1, 4, false},  {96, 1, 4, false},
          {112, 1, 4, false}, {128, 1, 4},        {144, 1, 3, false}, {160, 1, 3, false}, {192, 1, 3, false},
          {208, 1, 2, false}, {224, 1, 2, false}, {256, 1, 2}};
}

std::vector<GemmShape> sorted_gemm_shapes(const Target& target, DType x_type) {
  if (x_type == DType::f32 || target.kernel != "hopper") return gemm_shapes(target, x_type);
  return {{32, 1, 4}, {64, 1, 4}, {128, 1, 4}};
}

// With the shortest pipeline, so that it goes round many times.
std::string gemm_plan(const Target& target, const GemmShape& shape, int64_t warpgroups, int64_t split_k) {
  return fmt::format("{} block_m={} warp_tiles={} warpgroups={} split_k={} stages=2", target.kernel, shape.block_m,
                     shape.warp_tiles, warpgroups, split_k);
}

// Every instantiation of a shape, half of them with a split of K. Only `split_k` may change a bit, whatever the shape.
void expect_gemm_shape_right(const Target& target, DType type, const GemmShape& shape, Random& random) {
  for (const auto& [small_groups, zero_points] :
       {std::pair{false, false}, {false, true}, {true, false}, {true, true}}) {
    const int64_t split_k = small_groups == zero_points ? 1 : random.pick({2, 3, 4, 5, 8});
    const MatrixFormat format{.n = random.between(70, 200) * 2 + (zero_points && small_groups ? 1 : 0),
                              .k = random.between(50, 80) * 8 + (split_k - 1) * 128,
                              .group_size = small_groups ? random.pick<int64_t>({16, 32, 48, 144})
                                                         : random.pick<int64_t>({128, 256, whole_row}),
                              .scale_type = random.pick(kernel_types),
                              .zero_points = zero_points,
                              .act_order = small_groups && random.one_in(3)};
    const QuantizedMatrix matrix = random_matrix(format, random.bits());
    const PackedMatrix packed = pack(matrix, target.device);
    const int64_t warpgroups = small_groups ? random.between(1, shape.most_warpgroups) : shape.most_warpgroups;
    const PackedMatrix forced = unstable::force(packed, gemm_plan(target, shape, warpgroups, split_k));
    const Addend c = random.pick({Addend::none, Addend::y_itself});
    const Call call{.kind = {random.between(shape.block_m / 2 + 1, shape.block_m + 30), type, type, true},
                    .beta = c == Addend::none ? 0 : 0.7F,
                    .c = c,
                    .bias_type = random.one_in(2) ? std::optional(type) : std::nullopt,
                    .scratch = random.one_in(2)};
    ASSERT_TRUE(computes(matrix, forced, call)) << describe(format);

    const PackedMatrix other =
        unstable::force(packed, gemm_plan(target, gemm_shapes(target, type).front(), 1, split_k));
    const HostArray x = gaussian(type, call.kind.m, format.k, random.bits());
    ASSERT_TRUE(same_bits(multiply(x, forced, DType::f32), multiply(x, other, DType::f32))) << describe(format);
  }
}

TEST_P(CudaPlans, AllServeExperts) {
  Random random(9);
  Stack w(target(), {{300, 1096, 32}, 5, Gate{}, DType::bf16});
  const auto expect_right = [&](const std::string& plan, DType type, int64_t tokens) {
    HostRouting routing = random_routing(tokens, 2, 5, Spread::skewed, random.bits());
    routing.ids.back() = -1;
    w.force(plan);
    EXPECT_TRUE(computes_pairs(gaussian(type, tokens, 1096, 9), w, routing, {type})) << plan;
  };
  for (const DType type : kernel_types) {
    for (int split_k = 1; split_k <= (target().kernel == "ampere" ? 1 : 8); split_k *= 2)
      expect_right(draw_gemv_plan(random, target().kernel, split_k, random.pick({1, 2, 4})), type, 1);
    for (const int k_warps : {1, 2, 4, 8})
      expect_right(draw_gemv_plan(random, target().kernel, 1, k_warps), type, random.between(2, 30));
    for (const GemmShape& shape : sorted_gemm_shapes(target(), type)) {
      expect_right(gemm_plan(target(), shape, random.between(1, shape.most_warpgroups), 1), type,
                   shape.block_m * 3 / 2 + 1);
    }
  }
}

// Sorted products have instantiations of their own. The experts' rows come to each width of wgmma.
TEST_P(CudaPlans, ServeExpertsOfEveryFormat) {
  Random random(11);
  HostRouting routing;
  for (int expert = 0; const int rows : {5, 30, 41, 60, 90, 131}) routing.ids.insert(routing.ids.end(), rows, expert++);
  std::vector<NamedFormat> formats{{}, {"", {.zero_points = true}}, {"", {.group_size = 48, .zero_points = true}}};
  formats.insert(formats.end(), named_formats.begin(), named_formats.end());
  for (const NamedFormat& named : formats) {
    Stack w(target(), {named.of_shape(70, 264), 6});
    for (const DType type : {DType::f16, DType::bf16}) {
      std::vector plans{draw_gemv_plan(random, target().kernel, 1, random.pick({1, 2}))};
      for (const GemmShape& shape : sorted_gemm_shapes(target(), type)) {
        if (shape.takes_wide_codes) plans.push_back(gemm_plan(target(), shape, 2, 1));
      }
      const HostArray x = gaussian(type, routing.tokens(), 264, 9);
      for (const std::string& plan : plans) {
        w.force(plan);
        ASSERT_TRUE(computes_pairs(x, w, routing, {type})) << describe(named.format) << plan;
      }
    }
  }
}

// More work items than CTAs. K ends within a stage, or before some warps' first chunk, and N within an N block.
TEST_P(CudaPlans, OfTheGemvTakeItemAfterItem) {
  Random random(10);
  for (const int64_t k : {136, 648}) {
    for (const NamedFormat& named : {NamedFormat{}, nvfp4}) {
      Stack w(target(), {named.of_shape(590, k), 120, {}, DType::bf16});
      const HostRouting routing = random_routing(200, 2, 120, Spread::skewed, random.bits());
      for (const int k_warps : {1, 2, 8}) {
        const std::string plan = draw_gemv_plan(random, target().kernel, 1, k_warps);
        w.force(plan);
        EXPECT_TRUE(computes_pairs(gaussian(DType::bf16, 200, k, 9), w, routing, {DType::bf16})) << plan;
      }
    }
  }
}

// With f32 x, a table that bf16 cannot hold takes two launches, and each must find its queue full.
TEST_P(CudaPlans, TakeEveryItemInBothLaunchesForAnF32Table) {
  Stack w(target(), {{.n = 590, .k = 136, .group_size = 64, .levels = Levels::f32_table}, 120});
  const HostRouting routing = random_routing(200, 2, 120, Spread::uniform, 1);
  for (const char* settings : {" cta_strips=1", " warpgroups=1"}) {
    w.force(target().kernel + settings);
    EXPECT_TRUE(computes_pairs(gaussian(DType::f32, 200, 136, 9), w, routing)) << settings;
  }
}

// Expert i has about 8i rows, so every width of wgmma comes up. With one warpgroup there are more items than CTAs.
TEST_P(CudaPlans, OfTheGemmTakeBatchesOfEverySize) {
  constexpr int experts = 28;
  HostRouting routing;
  for (int expert = 0; expert < experts; ++expert)
    routing.ids.insert(routing.ids.end(), 8 * expert + expert % 2, expert);
  std::ranges::shuffle(routing.ids, std::mt19937(1));
  Stack w(target(), {{.n = 330, .k = 136}, experts});
  const HostArray x = gaussian(DType::f16, routing.tokens(), 136, 9);
  std::optional<HostArray> first;
  for (const GemmShape& shape : sorted_gemm_shapes(target(), DType::f16)) {
    w.force(gemm_plan(target(), shape, 1, 1) + " ctas_per_sm=1");
    const HostArray y = run_routed(x, w, routing, {DType::f16});
    if (!first) {
      ASSERT_TRUE(computes_pairs(x, w, routing, {DType::f16}));
      first = y;
    }
    EXPECT_TRUE(same_bits(y, *first)) << shape.block_m;
  }
}

void expect_gemm_right(const Target& target, DType type) {
  Random random(6, static_cast<uint64_t>(type));
  for (const GemmShape& shape : gemm_shapes(target, type)) expect_gemm_shape_right(target, type, shape, random);
}

TEST_P(CudaPlans, OfTheGemmAreRightForF16) { expect_gemm_right(target(), DType::f16); }
TEST_P(CudaPlans, OfTheGemmAreRightForBf16) { expect_gemm_right(target(), DType::bf16); }
TEST_P(CudaPlans, OfTheGemmAreRightForF32) { expect_gemm_right(target(), DType::f32); }

// Some shapes dequantize close scales in one step, with little range. The large scales meet only zeros, to hide
// nothing.
TEST_P(CudaPlans, OfTheGemmAgreeInF16WhateverTheSpreadOfScales) {
  HostArray x = gaussian(DType::f16, 40, 512, 1);
  for (int64_t i = 0; i < x.rows() * 128; ++i) x.set(i / 128, i % 128, 0);
  for (const int64_t group_size : {32, 128}) {
    for (const int spread : {0, 5, 6, 12}) {
      MatrixData data = random_matrix_data({64, 512, group_size}, 1);
      for (int row = 0; row < data.scales.rows(); ++row) {
        const double largest = std::ldexp(row % 4 < 2 ? 0x1.004p0 : -0x1.ffcp0, row % 17 - 2);
        for (int64_t group = 0; group < data.scales.columns(); ++group) {
          data.scales.set(row, group, row == 9 ? 0 : std::ldexp(largest, group == 0 ? 0 : -spread));
        }
      }
      const QuantizedMatrix matrix = data.matrix();
      const PackedMatrix packed = pack(matrix, device());
      const auto product = [&](const GemmShape& shape) {
        return multiply(x, unstable::force(packed, gemm_plan(target(), shape, 1, 1)), DType::f32);
      };
      const std::vector<GemmShape> shapes = gemm_shapes(target(), DType::f16);
      const HostArray y = product(shapes.back());
      EXPECT_TRUE(Expected(x, matrix, {x.rows(), DType::f16, DType::f32}).matches(y)) << spread;
      for (const GemmShape& shape : shapes)
        EXPECT_TRUE(same_bits(product(shape), y)) << shape.block_m << ", " << spread;
    }
  }
}

// Every instantiation for offsets, for tables, for floats and for wide codes.
TEST_P(CudaPlans, OfOtherFamiliesAreRight) {
  Random random(7);
  const NamedFormat small_offsets{"", {.group_size = 16, .levels = Levels::offsets}};
  const NamedFormat large_offsets{"", {.group_size = 192, .levels = Levels::float_zeros}};
  const NamedFormat small_table{"", {.group_size = 16, .levels = Levels::table}};
  const NamedFormat large_table{"", {.group_size = 32, .levels = Levels::table}};
  std::vector formats{q4_k, small_offsets, large_offsets, small_table, large_table, mxfp4, nvfp4};
  std::ranges::copy_if(named_formats, std::back_inserter(formats),
                       [](const NamedFormat& one) { return one.format.code_bits > 4; });
  for (const auto& [levels, bits] :
       {std::pair{Levels::offsets, 6}, {Levels::offsets, 8}, {Levels::integers, 8}, {Levels::float8, 8}}) {
    formats.push_back({"", {.group_size = 16, .levels = levels, .code_bits = bits}});
  }
  for (const NamedFormat& named : formats) {
    const QuantizedMatrix matrix = random_matrix(named.of_shape(random.between(130, 200), 520), random.bits());
    const PackedMatrix packed = pack(matrix, device());
    const auto split_k = [&] { return random.pick({1, 2}); };
    for (const DType type : kernel_types) {
      for (const int64_t m : {3, 13}) {
        const std::string plan = draw_gemv_plan(random, target().kernel, split_k(), random.pick({1, 2}));
        ASSERT_TRUE(computes(matrix, unstable::force(packed, plan), {.kind = {m, type, type}}))
            << describe(named.format);
      }
      for (const GemmShape& shape : gemm_shapes(target(), type)) {
        if (named.format.code_bits > 4 && !shape.takes_wide_codes) continue;
        const std::string plan = gemm_plan(target(), shape, random.between(1, shape.most_warpgroups), split_k());
        ASSERT_TRUE(computes(matrix, unstable::force(packed, plan), {.kind = {shape.block_m - 3, type, type, true}}))
            << describe(named.format);
      }
    }
  }
}

// Few enough CTA tiles for a sanitizer, but more than CTAs.
TEST_P(CudaPlans, OfTheGemmRefillThePipelineAcrossCtaTiles) {
  const QuantizedMatrix matrix = random_matrix({.n = 64 * 200, .k = 264}, 7);
  const std::string plan = gemm_plan(target(), gemm_shapes(target(), DType::bf16).front(), 1, 1) + " ctas_per_sm=1";
  EXPECT_TRUE(
      computes(matrix, unstable::force(pack(matrix, device()), plan), {.kind = {9, DType::bf16, DType::bf16, true}}));
}

// More CTA tiles than CTAs, in N blocks of two sizes and in a short last section.
TEST_P(CudaLargePlans, OfTheGemmTakeTileAfterTile) {
  for (const DType type : {DType::bf16, DType::f32}) {
    const QuantizedMatrix matrix = random_matrix({.n = 5000, .k = 264, .group_size = 64, .zero_points = true}, 7);
    const PackedMatrix packed = pack(matrix, device());
    for (const GemmShape& shape : gemm_shapes(target(), type)) {
      const int n_blocks = 5000 / (64 * shape.warp_tiles) / shape.most_warpgroups + 4;
      const std::string plan =
          fmt::format("{} ctas_per_sm=1 n_blocks={}", gemm_plan(target(), shape, shape.most_warpgroups, 1), n_blocks);
      EXPECT_TRUE(computes(matrix, unstable::force(packed, plan), {.kind = {1300, type, type}}));
    }
  }
}

// With f32 x, a table that bf16 cannot hold takes two launches, and only an f32 y can lie between them.
TEST_P(CudaPlans, AreShownForTheTypeOfY) {
  const PackedMatrix w = target().pack(random_matrix({.n = 64, .k = 256, .levels = Levels::f32_table}, 1));
  const DeviceArray x(device(), DType::f32, 1, w.k());
  const auto plan_for = [&](DType y_type) {
    return unstable::plan(x.view(), w, DeviceArray(device(), y_type, 1, w.n()).view());
  };
  EXPECT_TRUE(plan_for(DType::f32).starts_with(target().kernel));
  EXPECT_EQ(plan_for(DType::bf16), "fallback");
}

TEST_P(CudaPlans, AskForScratchOnlyWhereTheyUseIt) {
  for (const bool act_order : {false, true}) {
    const PackedMatrix packed = pack(random_matrix({.n = 4096, .k = 1024, .act_order = act_order}, 1), device());
    const DeviceArray x(device(), DType::bf16, 100, packed.k());
    const DeviceArray y(device(), DType::bf16, 100, packed.n());
    for (const int split_k : {1, 2}) {
      const PackedMatrix w = unstable::force(packed, fmt::format("{} split_k={}", target().kernel, split_k));
      const bool uses_it = act_order || (split_k > 1 && target().kernel == "ampere");
      EXPECT_EQ(call_scratch_bytes(x.view(), w, y.view()), uses_it ? scratch_bytes(w, 100) : 0);
    }
  }
}

// A narrow matrix with a long K is one that every planner splits. The second plan makes sure.
TEST_P(CudaPlans, OfTheGemmGiveTheSameBitsWithAndWithoutScratch) {
  Random random(8);
  for (const NamedFormat& named : {NamedFormat{}, q4_k, nvfp4, q6_k}) {
    for (const DType type : kernel_types) {
      MatrixFormat format = named.of_shape(random.between(100, 300) * 2, random.between(300, 700) * 8);
      format.act_order = random.one_in(3);
      const QuantizedMatrix matrix = random_matrix(format, random.bits());
      const PackedMatrix packed = random.one_in(2) ? pack(matrix, device()) : pack(matrix, device(), {.gate = Gate{}});
      for (const std::string& settings :
           {std::string(), fmt::format(" warp_tiles=1 split_k={}", random.between(2, 8))}) {
        const PackedMatrix w = unstable::force(packed, target().kernel + settings);
        const HostArray x = gaussian(type, random.between(9, 150), format.k, random.bits());
        const DeviceArray device_x(device(), x);
        const DeviceArray y(device(), type, x.rows(), w.outputs());
        const MatmulOptions options{.alpha = 0.3F};
        matmul(device_x.view(), w, y.view(), options);
        ASSERT_TRUE(same_bits(y.read(), multiply(x, w, type, options))) << describe(format) << settings;
      }
    }
  }
}

TEST_P(CudaPlans, OfTheGemvGiveTheSameBitsWithAndWithoutScratch) {
  Random random(3);
  for (const NamedFormat& named : {NamedFormat{}, q4_k, nvfp4, q6_k}) {
    for (const DType type : kernel_types) {
      MatrixFormat format = named.of_shape(random.between(100, 300), random.between(300, 700) * 8);
      format.act_order = random.one_in(3);
      const PackedMatrix packed = pack(random_matrix(format, random.bits()), device());
      for (const std::string& settings : {std::string(), fmt::format(" k_warps=1 split_k={}", random.pick({2, 4}))}) {
        const PackedMatrix w = unstable::force(packed, target().kernel + settings);
        const HostArray x = gaussian(type, random.between(1, settings.empty() ? 16 : 40), format.k, random.bits());
        const DeviceArray device_x(device(), x);
        const DeviceArray y(device(), DType::f32, x.rows(), w.n());
        matmul(device_x.view(), w, y.view());
        ASSERT_TRUE(same_bits(y.read(), multiply(x, w, DType::f32))) << describe(format) << settings;
      }
    }
  }
}

// Scratch of any size and alignment is used as far as it goes, and no further.
TEST_P(CudaPlans, PrepareXInWhateverScratchThereIs) {
  const QuantizedMatrix matrix = random_matrix({.n = 64, .k = 8200, .act_order = true}, 6);
  const PackedMatrix unforced = pack(matrix, device());
  constexpr size_t guard = 64;
  for (const auto& [type, is_gemm] :
       {std::pair{DType::f16, false}, {DType::f32, false}, {DType::f16, true}, {DType::f32, true}}) {
    const PackedMatrix packed =
        unstable::force(unforced, target().kernel + (is_gemm ? " warp_tiles=1" : " cta_strips=1") + " prepare_x=1");
    const HostArray x = gaussian(type, 41, matrix.k(), 7);
    const Expected expected(x, matrix, {x.rows(), type, type});
    const DeviceArray on_device(device(), x);
    for (const int64_t rows : {1, 19, 41}) {
      const size_t bytes = scratch_bytes(packed, rows);
      const Buffer memory = poisoned_buffer(device(), 3 + bytes + guard);
      const DeviceArray y(device(), type, x.rows(), matrix.n());
      const MatmulOptions options{.scratch = {memory.data(), bytes, 3}};
      EXPECT_EQ(unstable::plan(on_device.view(), packed, y.view(), options).ends_with("prepare_x=1"),
                is_gemm || rows > 1);
      matmul(on_device.view(), packed, y.view(), options);
      EXPECT_TRUE(expected.matches(y.read()));

      std::vector<std::byte> around(3 + guard);
      memory.read(around.data(), 3);
      memory.read(around.data() + 3, guard, 3 + bytes);
      EXPECT_EQ(around, std::vector<std::byte>(around.size(), poison));
    }
  }
}

}  // namespace
}  // namespace nybble::conformance
