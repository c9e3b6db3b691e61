#include "benchmarks/rate_fit.hpp"

#include <gtest/gtest.h>

#include "cuda/plan/text.hpp"
#include "gpus.hpp"

namespace nybble::impl::cuda {
namespace {

TEST(CudaRates, EachHasARowOfItsOwn) {
  Rates rates{};
  for (const Rate& rate : rate_table()) EXPECT_EQ(++rate.in(rates), 1) << rate.name;
}

// Timings from a GPU whose clusters are slow to add up.
TEST(CudaRates, AreFittedToAnotherGpu) {
  const Rates& start = rates_of(Arch::hopper);
  Rates truth = start;
  truth.gemv.split_k_clocks *= 12;
  std::vector<Cell> cells;
  for (const int64_t n : {512, 1024, 4096, 14336}) {
    Cell& cell = cells.emplace_back(Cell{problem_of(n, 4096, 16), {}});
    for (int split_k = 1; split_k <= max_split_k; split_k *= 2) {
      for (const int strips : {1, 2, 4}) {
        const Plan plan =
            make_plan(cell.problem, h100, read_forced({"hopper", {{"split_k", split_k}, {"cta_strips", strips}}}));
        cell.timings.push_back({plan, estimate(plan, cell, h100, truth)});
      }
    }
  }
  const Rates fitted = fit_rates(cells, h100, start);
  const Verdict before = judge(cells, h100, start);
  const Verdict after = judge(cells, h100, fitted);
  EXPECT_GT(before.regret, 0.02);
  EXPECT_LT(after.regret, before.regret / 2);
  EXPECT_LT(after.error, before.error / 2);
  EXPECT_GT(fitted.gemv.split_k_clocks, 3 * start.gemv.split_k_clocks);
  EXPECT_EQ(fitted.gemm.wave_clocks, start.gemm.wave_clocks);
}

}  // namespace
}  // namespace nybble::impl::cuda
