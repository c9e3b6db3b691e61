#pragma once

#include "cuda/plan/plan.hpp"

namespace nybble::impl::cuda {

// How long the GEMM takes with a plan. Good for ranking the plans of one problem.
float estimate_clocks(const GemmPlan& plan, const Problem& problem, const Gpu& gpu);

}  // namespace nybble::impl::cuda
