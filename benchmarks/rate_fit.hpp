// Fits the CUDA planner's rates to timings of forced plans.
#pragma once

#include <algorithm>
#include <cmath>
#include <span>
#include <tuple>
#include <vector>

#include "cuda/plan/gemm_model.hpp"
#include "cuda/plan/gemv_model.hpp"

namespace nybble::impl::cuda {

struct TimedPlan {
  Plan plan;
  float clocks;
};

// The plans of one problem.
struct Cell {
  float best_clocks() const { return std::ranges::min(timings, {}, &TimedPlan::clocks).clocks; }

  Problem problem;
  std::vector<TimedPlan> timings;
};

inline float estimate(const Plan& plan, const Cell& cell, const Gpu& gpu, const Rates& rates) {
  return plan.method == Method::gemm ? estimate_clocks(plan.gemm, cell.problem, gpu, rates)
                                     : estimate_clocks(plan.gemv, cell.problem, gpu, rates);
}

// Both as shares.
struct Verdict {
  double error;   // of an estimate, as the root of the mean square
  double regret;  // by which the plan with the least estimate is slower than the best
};

inline Verdict judge(std::span<const Cell> cells, const Gpu& gpu, const Rates& rates) {
  double squares = 0;
  double regrets = 0;
  for (const Cell& cell : cells) {
    std::pair chosen{HUGE_VALF, 0.0F};
    for (const auto& [plan, clocks] : cell.timings) {
      const float estimated = estimate(plan, cell, gpu, rates);
      squares += std::pow(std::log(estimated / clocks), 2) / static_cast<double>(cell.timings.size());
      chosen = std::min(chosen, {estimated, clocks});
    }
    regrets += chosen.second / cell.best_clocks() - 1;
  }
  const auto count = static_cast<double>(cells.size());
  return {std::sqrt(squares / count), regrets / count};
}

// A planner must rank the plans of one problem, so an error that they all share counts little, and so does that of a
// plan which is far from the best. A timing is the difference of two layers', so a short one is mostly noise.
inline double ranking_loss(std::span<const Cell> cells, const Gpu& gpu, const Rates& rates) {
  constexpr double shared_error_weight = 0.1;
  const float rest_of_layer = gpu.clocks(4000);
  double loss = 0;
  for (const Cell& cell : cells) {
    const float best = cell.best_clocks() + rest_of_layer;
    double weights = 0;
    double errors = 0;
    double squares = 0;
    for (const auto& [plan, clocks] : cell.timings) {
      const double weight = std::pow(best / (clocks + rest_of_layer), 8);
      const double error = std::log((estimate(plan, cell, gpu, rates) + rest_of_layer) / (clocks + rest_of_layer));
      weights += weight;
      errors += weight * error;
      squares += weight * error * error;
    }
    loss += squares / weights - (1 - shared_error_weight) * std::pow(errors / weights, 2);
  }
  return loss / static_cast<double>(cells.size());
}

// Greedy coordinate descent: each move multiplies the one rate that gains most. Leaving the start has a price, so a
// rate that the timings say little about stays.
inline Rates fit_rates(std::span<const Cell> cells, const Gpu& gpu, Rates start) {
  constexpr double price_of_moving = 1e-5;
  constexpr int moves_per_step = 40;
  const auto cost = [&](Rates rates) {
    double distance = 0;
    for (const Rate& rate : rate_table()) {
      if (rate.in(start) != 0) distance += std::abs(std::log(rate.in(rates) / rate.in(start)));
    }
    return ranking_loss(cells, gpu, rates) + price_of_moving * distance;
  };
  Rates best = start;
  double least = cost(best);
  for (const float step : {2.0F, 1.3F, 1.1F, 1.03F}) {
    for (int move = 0; move < moves_per_step; ++move) {
      const Rates from = best;
      const double before = least;
      for (const Rate& rate : rate_table()) {
        for (const float factor : {step, 1 / step}) {
          Rates trial = from;
          rate.in(trial) *= factor;
          if (const double own = cost(trial); own < least) std::tie(best, least) = std::pair(trial, own);
        }
      }
      if (least == before) break;
    }
  }
  return best;
}

}  // namespace nybble::impl::cuda
