#pragma once

#include "cuda/plan/plan.hpp"
#include "cuda/plan/rates.hpp"

namespace nybble::impl::cuda {

// How long the GEMM takes with a plan. Good for ranking the plans of one problem.
float estimate_clocks(const GemmPlan& plan, const Problem& problem, const Gpu& gpu, const Rates& all_rates);

}  // namespace nybble::impl::cuda
