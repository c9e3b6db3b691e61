#include "cuda/plan.hpp"

#include <gtest/gtest.h>

#include <random>

#include "core/error.hpp"
#include "cuda/plan_text.hpp"

namespace nybble::impl::cuda {
namespace {

constexpr Gpu t4{Kernel::plain, 40, 64 * 1024, 201};
constexpr Gpu a100{Kernel::ampere, 108, 164 * 1024, 1446};
constexpr Gpu rtx_4090{Kernel::ampere, 128, 100 * 1024, 400};
constexpr Gpu h100{Kernel::hopper, 132, 228 * 1024, 1693};
constexpr Gpu b200{Kernel::hopper, 148, 228 * 1024, 4070};
constexpr Gpu rtx_5090{Kernel::hopper, 170, 100 * 1024, 744};
constexpr Gpu tiny{Kernel::ampere, 2, 100 * 1024, 64};
constexpr auto tensor_core_gpus = {a100, rtx_4090, h100, b200, rtx_5090, tiny};

Problem problem_of(int64_t n, int64_t k, int64_t m) {
  return {Layout({n, k, 128, count_groups(k, 128), DType::f16}), m, DType::bf16, XAccess::copied, false, 0};
}

// Any size from 1 to the limits, and the formats and types that take the most shared memory.
Problem random_problem(std::mt19937_64& random) {
  const auto size = [&](int bits) {
    return static_cast<int64_t>(1 + random() % (uint64_t{1} << random() % (bits + 1)));
  };
  const int64_t k = size(random() % 8 == 0 ? 30 : 16);
  const int64_t group_size = std::array<int64_t, 5>{16, 32, 48, 128, whole_row}[random() % 5];
  const DType scale_type = random() % 2 == 0 ? DType::f32 : DType::f16;
  const Format format{size(random() % 8 == 0 ? 30 : 18),
                      k,
                      group_size,
                      count_groups(k, group_size),
                      scale_type,
                      false,
                      random() % 2 == 0};
  const DType x_type = random() % 3 == 0 ? DType::f32 : DType::f16;
  const bool gathered = x_type == DType::f32 || random() % 4 == 0;
  return {Layout(format),    size(random() % 8 == 0 ? 34 : 5), x_type, gathered ? XAccess::gathered : XAccess::copied,
          random() % 4 == 0, random() % 2 == 0 ? 0 : 16};
}

TEST(CudaPlan, FitsEveryGpu) {
  std::mt19937_64 random(1);
  for (int i = 0; i < 1000; ++i) {
    const Problem problem = random_problem(random);
    for (const Gpu& gpu : tensor_core_gpus) {
      const Plan whole = make_plan(problem, gpu);
      const DecodePlan& plan = whole.decode;
      const DecodeGeometry geometry(problem.layout, problem.x_type, plan);
      SCOPED_TRACE(describe(whole));
      ASSERT_EQ(whole.kernel, gpu.best_kernel);
      ASSERT_LE(plan.split, gpu.best_kernel == Kernel::hopper ? max_split : 1);
      ASSERT_LE(plan.split, problem.layout.chunks);
      ASSERT_LE(geometry.used_bytes, plan.shared_bytes);
      ASSERT_LE(plan.shared_bytes, gpu.shared_bytes - 1024);
      ASSERT_LE(geometry.warps, max_block_warps);
      ASSERT_LE(geometry.x_rows, max_x_rows);
      ASSERT_GE(plan.x_warps, 1);
      ASSERT_EQ(plan.stage_chunks % plan.phases, 0);
      ASSERT_TRUE(plan.window >= 1 && plan.window <= plan.stages && plan.stages <= max_stages);
    }
  }
}

TEST(CudaPlan, KeepsTheOrderOfSumsWhereBitsArePromised) {
  std::mt19937_64 random(2);
  for (int i = 0; i < 100; ++i) {
    Problem problem = random_problem(random);
    for (const Gpu& gpu : tensor_core_gpus) {
      problem.m = 1;
      problem.batch_invariant = false;
      const DecodePlan alone = make_plan(problem, gpu).decode;
      for (const int64_t m : {2, 5, 8, 9, 16, 17, 1000}) {
        Problem batch = problem;
        batch.m = m;
        batch.batch_invariant = m > 8;
        batch.scratch_tokens = m % 3 == 0 ? 0 : 16;
        if (batch.x_access == XAccess::copied && m % 2 == 1) batch.x_access = XAccess::gathered_as_it_lies;
        const DecodePlan plan = make_plan(batch, gpu).decode;
        ASSERT_EQ(plan.split, alone.split);
        ASSERT_EQ(plan.phases, alone.phases);
      }
    }
  }
}

TEST(CudaPlan, SplitsANarrowMatrixToFillTheGpu) {
  const Problem narrow = problem_of(1024, 8192, 1);
  const DecodePlan plan = make_plan(narrow, h100).decode;
  EXPECT_GE(DecodeGeometry(narrow.layout, narrow.x_type, plan).bands * plan.split, h100.multiprocessors / 2);
}

TEST(CudaPlan, SharesXAmongMoreRowsAsItGrows) {
  EXPECT_GE(make_plan(problem_of(65536, 8192, 16), h100).decode.band_strips, 4);
}

TEST(CudaPlan, PreparesABatchThatNeedsGatheringIfThereIsScratch) {
  Problem problem = problem_of(4096, 4096, 1000);
  problem.scratch_tokens = 48;
  EXPECT_EQ(make_plan(problem, h100).decode.prepare_x, 0);

  problem.x_access = XAccess::gathered;
  const Plan prepared = make_plan(problem, h100);
  EXPECT_TRUE(prepared.decode.prepare_x == 1 && !prepared.decode.gather_x);
  EXPECT_EQ(prepared.launch_tokens, 48);

  problem.scratch_tokens = 0;
  const Plan gathered = make_plan(problem, h100);
  EXPECT_TRUE(gathered.decode.prepare_x == 0 && gathered.decode.gather_x);
}

TEST(CudaPlan, TuringTakesThePlainKernel) { EXPECT_EQ(describe(make_plan(problem_of(4096, 4096, 1), t4)), "plain"); }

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
    return describe(make_plan(problem_of(4096, 4096, m), h100, read_forced(parse_forced_plan(text, kernel_names))));
  } catch (const Error& error) {
    return error.what();
  }
}

TEST(CudaPlan, CanBeForcedAsItIsDescribed) {
  for (const int64_t m : {1, 8, 16, 100}) {
    const std::string chosen = describe(make_plan(problem_of(4096, 4096, m), h100));
    EXPECT_EQ(forced(chosen, m), chosen);
  }
  EXPECT_TRUE(forced("hopper split=8 strips=3").starts_with("hopper split=8 strips=3 "));
  EXPECT_TRUE(forced("ampere").starts_with("ampere split=1 "));
}

TEST(CudaPlan, RefusesSettingsThatCannotRun) {
  for (const auto& [text, reason] : {std::pair{"hopper tiles=2", "unknown setting 'tiles'"},
                                     {"hopper split=3", "power of two"},
                                     {"hopper split=16", "from 1 to 8"},
                                     {"hopper stages=0", "from 1 to"},
                                     {"ampere split=2", "only the kernel hopper"},
                                     {"plain split=1", "takes none"},
                                     {"hopper phases=3", "contradict"},
                                     {"hopper strips=8 phases=2", "more warps"},
                                     {"hopper stages=2 window=3", "contradict"},
                                     {"hopper stage_chunks=32 stages=12", "shared memory"}}) {
    EXPECT_NE(forced(text).find(reason), std::string::npos) << text << ": " << forced(text);
  }
}

}  // namespace
}  // namespace nybble::impl::cuda
