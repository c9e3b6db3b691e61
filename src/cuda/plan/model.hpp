// What the models and planners of both tensor-core kernels share.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>

#include "cuda/plan/plan.hpp"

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
  const float uniform = estimate_clocks(plan, problem, gpu);
  if (problem.experts == 0) return uniform;
  problem.skewed = true;
  return (uniform + estimate_clocks(plan, problem, gpu)) / 2;
}

inline constexpr float preparing_clocks = 3000;  // one more kernel in the chain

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

// A cluster lies within one group of SMs. The groups have about 16, with a smaller one left over, and some
// SMs can form only pairs.
inline int clusters_at_once(const Gpu& gpu, int split_k, int ctas_per_sm = 1) {
  constexpr int group = 16;
  if (split_k <= 2) return std::max(1, gpu.sms * ctas_per_sm / split_k);
  const int grouped = gpu.sms * 10 / 11;
  return std::max(1, grouped / group * (group * ctas_per_sm / split_k) + grouped % group * ctas_per_sm / split_k);
}

}  // namespace nybble::impl::cuda
