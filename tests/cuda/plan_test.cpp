#include "cuda/plan/plan.hpp"

#include <gtest/gtest.h>

#include <cmath>
#include <random>

#include "core/error.hpp"
#include "cuda/plan/gemm_model.hpp"
#include "cuda/plan/gemm_planner.hpp"
#include "cuda/plan/gemv_model.hpp"
#include "cuda/plan/text.hpp"
#include "gpus.hpp"

namespace nybble::impl::cuda {
namespace {

// Any size from 1 to the limits, and the formats and types that take the most shared memory.
Problem random_problem(std::mt19937_64& random) {
  const auto size = [&](int bits) {
    const uint64_t most = uint64_t{1} << random() % (bits + 1);
    return static_cast<int64_t>(1 + random() % most);
  };
  const int64_t k = size(random() % 8 == 0 ? 30 : 16);
  const int64_t group_size = std::array<int64_t, 5>{16, 32, 48, 128, whole_row}[random() % 5];
  const DType scale_type = random() % 2 == 0 ? DType::f32 : DType::f16;
  Format format{size(random() % 8 == 0 ? 30 : 18),
                k,
                group_size,
                count_groups(k, group_size),
                scale_type,
                false,
                random() % 2 == 0};
  if (random() % 2 == 0) {
    format.has_zeros = false;
    format.family = random() % 2 == 0 ? Family::offset : Family::table;
    format.subscale = random() % 2 == 0 ? Subscale::none : Subscale::int8;
  }
  const DType x_type = random() % 3 == 0 ? DType::f32 : DType::f16;
  const bool gathered = x_type == DType::f32 || random() % 4 == 0;
  return {Layout(format),    size(random() % 8 == 0 ? 34 : 11), x_type, gathered ? XAccess::gathered : XAccess::copied,
          random() % 4 == 0, random() % 2 == 0 ? 0 : 16};
}

Problem routed(Problem problem, std::mt19937_64& random) {
  const auto choices = static_cast<int64_t>(1 + random() % 8);
  const int64_t most_experts = max_experts >> random() % 10;
  problem.experts = static_cast<int>(1 + random() % most_experts);
  problem.tokens = static_cast<int>(std::min(problem.m, max_16_bit_pairs / choices));
  problem.is_sorted = problem.tokens > 1;
  problem.m = problem.tokens * choices;
  problem.x_access = XAccess::copied;
  return problem;
}

void expect_fits(const GemvPlan& plan, const Problem& problem, const Gpu& gpu) {
  const GemvGeometry geometry(problem.layout, problem.x_type, plan);
  EXPECT_LE(geometry.used_bytes, plan.shared_bytes);
  EXPECT_LE(plan.shared_bytes, gpu.shared_bytes - 1024);
  EXPECT_LE(geometry.warps, max_lone_cta_warps);
  EXPECT_LE(geometry.x_rows, max_x_rows);
  EXPECT_GE(plan.x_warps, 1);
  EXPECT_EQ(plan.stage_chunks % plan.k_warps, 0);
  EXPECT_TRUE(plan.window >= 1 && plan.window <= plan.stages && plan.stages <= max_stages);
}

void expect_fits(const GemmPlan& plan, int64_t launch_tokens, const Problem& problem, const Gpu& gpu) {
  const GemmShape& shape = gemm_shapes.at(plan.shape);
  const int warpgroup_tiles = ceil_div(problem.layout.strips, shape.warpgroup_strips());
  EXPECT_EQ(shape.wgmma, gpu.arch == Arch::hopper);
  EXPECT_EQ(shape.x, plan.fp8 != 0 ? XKind::fp8 : problem.x_type == DType::f32 ? XKind::f32 : XKind::half);
  EXPECT_TRUE(plan.fp8 == 0 || (problem.may_round_x && !plan.gather_x && plan.prepare_x == 0));
  EXPECT_LE(GemmGeometry(problem.layout, 1, plan).used_bytes, plan.shared_bytes);
  EXPECT_LE((plan.shared_bytes + 1024) * plan.ctas_per_sm, gpu.shared_bytes);
  EXPECT_LE(plan.ctas_per_sm * (1 + plan.warpgroups) * 128 * shape.registers, 65536);
  EXPECT_LE(plan.warpgroups, shape.max_warpgroups);
  EXPECT_TRUE(plan.n_blocks <= warpgroup_tiles && warpgroup_tiles <= int64_t{plan.n_blocks} * plan.warpgroups);
  EXPECT_TRUE(plan.stages >= 2 && plan.stages <= max_stages);
  EXPECT_LE(ceil_div<int64_t>(launch_tokens, shape.block_tokens()) * plan.n_blocks, 1 << 30);
}

int split_k_of(const Plan& plan) { return plan.method == Method::gemm ? plan.gemm.split_k : plan.gemv.split_k; }

// CTAs that add up in scratch take the place of k warps.
std::tuple<Method, int, int> order_of_sums(const Plan& plan) {
  if (plan.gemv.in_scratch) return {plan.method, plan.gemv.k_warps, plan.gemv.split_k};
  return {plan.method, split_k_of(plan), plan.gemv.k_warps};
}

TEST(CudaPlan, FitsEveryGpu) {
  std::mt19937_64 random(1);
  for (int i = 0; i < 1000 && !HasFailure(); ++i) {
    Problem problem = i % 4 == 0 ? routed(random_problem(random), random) : random_problem(random);
    problem.may_round_x = i % 3 == 0;
    for (const Gpu& gpu : tensor_core_gpus) {
      const Plan plan = make_plan(problem, gpu);
      SCOPED_TRACE(describe(plan));
      EXPECT_EQ(plan.arch, gpu.arch);
      EXPECT_TRUE(gpu.can_split(plan.method == Method::gemm ? plan.gemm.ranks() : plan.gemv.split_k));
      EXPECT_LE(split_k_of(plan), problem.layout.chunks);
      EXPECT_TRUE(plan.launch_tokens > 0 && (!plan.prepares_x() || plan.launch_tokens <= problem.scratch_tokens));
      if (plan.method == Method::gemm) {
        expect_fits(plan.gemm, plan.launch_tokens, problem, gpu);
      } else {
        expect_fits(plan.gemv, problem, gpu);
      }
    }
  }
}

TEST(CudaPlan, TakesFp8WhereItPaysOrAtEveryM) {
  for (const Gpu& gpu : {h100, rtx_4090, rtx_5090}) {
    for (const int64_t m : {1, 16, 24, 2048, 100'000}) {
      Problem problem = problem_of(14336, 4096, m);
      problem.holds_slices = true;
      EXPECT_FALSE(make_plan(problem, gpu).rounds_x());
      problem.may_round_x = true;
      EXPECT_EQ(make_plan(problem, gpu).rounds_x(), m >= 2048) << m;
      problem.batch_invariant = true;
      const Plan plan = make_plan(problem, gpu);
      EXPECT_TRUE(plan.rounds_x());
      EXPECT_LE(rounded_bytes(problem.layout, plan.launch_tokens),
                x_scratch_bytes(problem.layout, m, Activations::fp8));
      problem.m = 1;
      EXPECT_EQ(order_of_sums(plan), order_of_sums(make_plan(problem, gpu)));
    }
  }
}

TEST(CudaPlan, ModelsTheLargestRoutedProductWithoutOverflow) {
  Problem problem = problem_of(1 << 30, 128, max_16_bit_pairs);
  problem.is_sorted = true;
  problem.experts = max_experts;
  problem.tokens = max_16_bit_pairs;
  problem.batch_invariant = true;
  for (const Gpu& gpu : tensor_core_gpus) {
    const GemmPlan plan = make_plan(problem, gpu).gemm;
    expect_fits(plan, modelled_tokens(plan, problem), problem, gpu);
  }
}

TEST(CudaPlan, KeepsTheOrderOfSumsWhereBitsArePromised) {
  std::mt19937_64 random(2);
  for (int i = 0; i < 100; ++i) {
    Problem problem = random_problem(random);
    for (const Gpu& gpu : tensor_core_gpus) {
      problem.m = 1;
      const Plan alone = make_plan(problem, gpu);
      for (const int64_t m : {2, 5, 8, 9, 16, 17, 129, 1000}) {
        if (m > 8 && !problem.batch_invariant) break;
        Problem batch = problem;
        batch.m = m;
        batch.scratch_tokens = m % 3 == 0 ? 0 : 16;
        if (batch.x_access == XAccess::copied && m % 2 == 1) batch.x_access = XAccess::gathered_as_it_lies;
        batch.holds_slices = batch.scratch_tokens != 0 && !has_clusters(gpu.arch);
        ASSERT_EQ(order_of_sums(make_plan(batch, gpu)), order_of_sums(alone));
      }
    }
  }
}

TEST(CudaPlan, KeepsTheOrderOfSumsWithoutScratch) {
  std::mt19937_64 random(3);
  for (int i = 0; i < 200; ++i) {
    Problem bare = random_problem(random);
    bare.m = static_cast<int64_t>(1 + random() % (i % 2 == 0 ? 16 : 300));
    bare.scratch_tokens = 0;
    for (const Gpu& gpu : tensor_core_gpus) {
      Problem full = bare;
      full.scratch_tokens = static_cast<int>(bare.m);
      full.holds_slices = !has_clusters(gpu.arch);
      const Plan with = make_plan(full, gpu);
      const Plan without = make_plan(bare, gpu);
      ASSERT_FALSE(without.uses_scratch());
      ASSERT_EQ(order_of_sums(with), order_of_sums(without));
    }
  }
}

// RTX 3060, 3090, 4090 and 5090 have 100 kB an SM, and from 28 to 170 of them.
TEST(CudaPlan, FillsDesktopGpusWithTheLayersOfAModel) {
  for (const Gpu& gpu : {rtx_3060, rtx_3090, rtx_4090, rtx_5090}) {
    for (const auto& [n, k] : {std::pair{6144, 4096}, {4096, 4096}, {28672, 4096}, {4096, 14336}, {1024, 14336}}) {
      for (const int64_t m : {16, 32, 50, 64, 128}) {
        Problem problem = problem_of(n, k, m);
        problem.holds_slices = !has_clusters(gpu.arch);
        const Plan plan = make_plan(problem, gpu);
        const int ctas = plan.method == Method::gemm
                             ? GemmGeometry(problem.layout, m, plan.gemm).cta_tiles * plan.gemm.ranks()
                             : GemvGeometry(problem.layout, problem.x_type, plan.gemv).n_blocks * plan.gemv.split_k *
                                   static_cast<int>(problem.passes(plan.gemv.tokens));
        EXPECT_GE(ctas, gpu.sms / 2) << n << " x " << k << ", M = " << m << ": " << describe(plan);
      }
    }
  }
}

TEST(CudaPlan, RoundsWeightsOnlyWhereThatIsAllowed) {
  for (const Gpu& gpu : tensor_core_gpus) {
    Problem problem = problem_of(28672, 4096, 16);
    EXPECT_EQ(make_plan(problem, gpu).method, Method::gemv);
    problem.batch_invariant = true;
    EXPECT_EQ(make_plan(problem, gpu).method, Method::gemm);
    EXPECT_EQ(make_plan(problem_of(28672, 4096, 64), gpu).method, Method::gemm);
    EXPECT_EQ(make_plan(problem_of(28672, 1 << 18, 64), gpu).method, Method::gemv);
  }
}

TEST(CudaPlan, ExpectsNoBatchToBeMuchSlowerThanALargerOne) {
  for (const Gpu& gpu : {a100, rtx_4090, h100, b200}) {
    for (const auto& [n, k] : {std::pair{768, 4096}, {4096, 4096}, {2880, 4096}, {28672, 4096}, {3584, 18944}}) {
      float least_of_larger = HUGE_VALF;
      for (int64_t m = 3000; m > 16; m = m * 15 / 16) {
        Problem problem = problem_of(n, k, m);
        problem.holds_slices = !has_clusters(gpu.arch);
        const Plan plan = make_plan(problem, gpu);
        const float clocks = plan.method == Method::gemm ? estimate_clocks(plan.gemm, problem, gpu, rates_of(gpu.arch))
                                                         : estimate_clocks(plan.gemv, problem, gpu, rates_of(gpu.arch));
        EXPECT_LE(clocks, 1.05F * least_of_larger) << n << " x " << k << ", M = " << m << ": " << describe(plan);
        least_of_larger = std::min(least_of_larger, clocks);
      }
    }
  }
}

// 448 warpgroup tiles are 3.4 for each SM. For four M blocks, N blocks of 3 and 4 fill four whole waves.
TEST(CudaPlan, CutsNToFillWholeWaves) {
  const GemmPlan plan = make_plan(problem_of(28672, 4096, 512), h100).gemm;
  EXPECT_EQ(ceil_div(512, plan.block_m) * plan.n_blocks * plan.split_k % h100.sms, 0);
}

// A table or wide codes leave the widest M blocks room for only two stages.
TEST(CudaPlan, TakesNarrowerMBlocksForAThirdStage) {
  Format with_table{4544, 18176, 32, 568, DType::f16};
  Format wide = with_table;
  with_table.family = Family::table;
  with_table.table = {0.1F};
  wide.code_bits = 8;
  for (const Format& format : {with_table, wide}) {
    for (const int64_t m : {650, 1500, 2048}) {
      EXPECT_GE(make_plan({Layout(format), m, DType::bf16, XAccess::copied, false, 0}, h100).gemm.stages, 3) << m;
    }
  }
}

TEST(CudaPlan, SplitsANarrowMatrixToFillTheGpu) {
  const Problem narrow = problem_of(1024, 8192, 1);
  const GemvPlan plan = make_plan(narrow, h100).gemv;
  EXPECT_GE(GemvGeometry(narrow.layout, narrow.x_type, plan).n_blocks * plan.split_k, h100.sms / 2);
}

TEST(CudaPlan, TakesNoClusterThatTheGpuCannotHold) {
  const Problem narrow = problem_of(32, 16384, 1);
  EXPECT_EQ(make_plan(narrow, h100).gemv.split_k, 8);
  EXPECT_EQ(make_plan(narrow, small_gpcs).gemv.split_k, 4);
  EXPECT_THROW(make_plan(narrow, small_gpcs, read_forced({"hopper", {{"split_k", 8}}})), Error);
}

TEST(CudaPlan, AGpuIsReadAsItIsDescribed) {
  for (const Gpu& gpu : tensor_core_gpus) EXPECT_EQ(read_gpu(describe(gpu)), gpu);
  EXPECT_THROW(read_gpu("hopper sms=132"), Error);
}

TEST(CudaPlan, SharesXAmongMoreRowsAsItGrows) {
  EXPECT_GE(make_plan(problem_of(65536, 8192, 16), h100).gemv.cta_strips, 4);
}

TEST(CudaPlan, PreparesABatchThatNeedsGatheringIfThereIsScratch) {
  for (const int m : {16, 1000}) {
    Problem problem = problem_of(4096, 4096, m);
    problem.scratch_tokens = std::min(m, 48);
    EXPECT_FALSE(make_plan(problem, h100).prepares_x());

    problem.x_access = XAccess::gathered;
    const Plan prepared = make_plan(problem, h100);
    EXPECT_TRUE(prepared.prepares_x() && !prepared.gemv.gather_x && !prepared.gemm.gather_x);
    EXPECT_EQ(prepared.launch_tokens, problem.scratch_tokens);

    problem.scratch_tokens = 0;
    const Plan gathered = make_plan(problem, h100);
    EXPECT_TRUE(!gathered.prepares_x() && (gathered.gemv.gather_x || gathered.gemm.gather_x));
  }
}

TEST(CudaPlan, KeepsAnF32TableWholeForF32Activations) {
  Format format{.n = 4096, .k = 4096, .family = Family::table, .table = {0.1F}};
  EXPECT_EQ(make_plan({Layout(format), 1, DType::bf16, XAccess::copied, false, 0}, h100).arch, Arch::hopper);
  EXPECT_EQ(make_plan({Layout(format), 1, DType::f32, XAccess::gathered, false, 0}, h100).arch, Arch::fallback);
  const Problem to_f32{Layout(format), 1, DType::f32, XAccess::gathered, false, 0, true};
  EXPECT_TRUE(needs_remainders(to_f32.layout, to_f32.x_type));
  EXPECT_EQ(make_plan(to_f32, h100).arch, Arch::hopper);
  format.table = {0.125F};
  EXPECT_EQ(make_plan({Layout(format), 1, DType::f32, XAccess::gathered, false, 0}, h100).arch, Arch::hopper);
}

TEST(CudaPlan, TuringTakesTheFallbackKernel) {
  EXPECT_EQ(describe(make_plan(problem_of(4096, 4096, 1), t4)), "fallback");
}

TEST(CudaPlan, IsRecalledAsItWasMade) {
  for (int round = 0; round < 2; ++round) {
    for (int64_t m = 1; m <= 12; ++m) {
      for (const Gpu& gpu : {h100, a100}) {
        for (const int64_t n : {512, 4096}) {
          EXPECT_EQ(describe(recall_plan(problem_of(n, 4096, m), gpu)),
                    describe(make_plan(problem_of(n, 4096, m), gpu)));
        }
      }
    }
  }
}

std::string forced(const std::string& text, int64_t m = 4) {
  try {
    return describe(make_plan(problem_of(4096, 4096, m), h100, read_forced(parse_forced_plan(text, arch_names))));
  } catch (const Error& error) {
    return error.what();
  }
}

TEST(CudaPlan, CanBeForcedAsItIsDescribed) {
  for (const int64_t m : {1, 8, 16, 100, 3000}) {
    const std::string chosen = describe(make_plan(problem_of(4096, 4096, m), h100));
    EXPECT_EQ(forced(chosen, m), chosen);
  }
  EXPECT_TRUE(forced("hopper split_k=8 cta_strips=3").starts_with("hopper split_k=8 cta_strips=3 "));
  EXPECT_TRUE(forced("ampere").starts_with("ampere split_k=1 "));
}

TEST(CudaPlan, RefusesSettingsThatCannotRun) {
  for (const auto& [text, reason] : {std::pair{"hopper lanes=2", "unknown setting 'lanes'"},
                                     {"hopper split_k=3", "contradict"},
                                     {"hopper block_m=128 k_warps=2", "other method"},
                                     {"hopper block_m=40", "contradict"},
                                     {"ampere block_m=256", "contradict"},
                                     {"hopper block_m=256 stages=4", "shared memory"},
                                     {"hopper split_k=16", "from 1 to 8"},
                                     {"hopper stages=0", "from 1 to"},
                                     {"ampere split_k=2 k_warps=2", "contradict"},
                                     {"hopper weight_warps=2", "contradict"},
                                     {"fallback split_k=1", "takes none"},
                                     {"hopper k_warps=3", "contradict"},
                                     {"hopper cta_strips=8 k_warps=2", "more warps"},
                                     {"hopper stages=2 window=3", "contradict"},
                                     {"hopper stage_chunks=32 stages=12", "shared memory"}}) {
    EXPECT_NE(forced(text).find(reason), std::string::npos) << text << ": " << forced(text);
  }
}

}  // namespace
}  // namespace nybble::impl::cuda
