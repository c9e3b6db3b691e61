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

inline int64_t slice_sums_bytes(const Problem& problem, int64_t tokens, int split_k) {
  return slice_sums_bytes(problem.layout, tokens * x_rows_per_token(problem.x_type), split_k);
}

inline bool can_add_in_scratch(const Problem& problem, int64_t tokens, int split_k, const Gpu& gpu) {
  return problem.holds_slices && slice_sums_bytes(problem, tokens, split_k) <= max_slice_sums_bytes &&
         gpu.can_split(split_k);
}

inline float adding_clocks(const Problem& problem, int64_t tokens, int split_k, const Gpu& gpu, const Rates& rates) {
  return gpu.clocks(rates.adding_ns) + static_cast<float>(slice_sums_bytes(problem, tokens, split_k)) /
                                           (rates.added_bytes_per_sm_clock * static_cast<float>(gpu.sms));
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
