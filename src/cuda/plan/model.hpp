// What the models and planners of both tensor-core kernels share.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>

#include "cuda/plan/plan.hpp"
#include "cuda/plan/rates.hpp"

namespace nybble::impl::cuda {

template <class KernelPlan>
struct Fastest {
  std::optional<KernelPlan> plan = {};
  float clocks = std::numeric_limits<float>::infinity();

  void keep_faster(const Fastest& other) {
    if (other.clocks < clocks) *this = other;
  }
};

// A routed product is planned before its routing is known, so it must suit both kinds.
template <class KernelPlan>
float expected_clocks(const KernelPlan& plan, Problem problem, const Gpu& gpu) {
  const float uniform = estimate_clocks(plan, problem, gpu, rates_of(gpu.arch));
  if (problem.experts == 0) return uniform;
  problem.skewed = true;
  return (uniform + estimate_clocks(plan, problem, gpu, rates_of(gpu.arch))) / 2;
}

// See common/spread.cuh. How many of a routed product's CTAs have work is not known.
inline bool can_spread(int64_t clusters, int split_k, const Problem& problem, const Gpu& gpu) {
  return has_pdl(gpu.arch) && problem.experts == 0 && clusters <= gpu.clusters_at_once(split_k);
}

// Activities that overlap take about as long as the slowest, and somewhat longer where two are close.
template <class... Clocks>
float overlapped(Clocks... clocks) {
  const auto fourth_power = [](double value) { return value * value * (value * value); };
  return static_cast<float>(std::sqrt(std::sqrt((fourth_power(clocks) + ...))));
}

template <class Number>
float real(Number value) {
  return static_cast<float>(value);
}

}  // namespace nybble::impl::cuda
