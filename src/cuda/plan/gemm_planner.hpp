#pragma once

#include <optional>

#include "cuda/plan/plan.hpp"

namespace nybble::impl::cuda {

// The fastest plan, by gemm_model.hpp, of those that have the settings in `fixed` that are not 0. Only such settings
// can leave none.
std::optional<GemmPlan> plan_gemm(GemmPlan fixed, const Problem& problem, const Gpu& gpu);

// The most rows of x for one launch.
int64_t launch_tokens(const GemmPlan& plan, const Problem& problem);

// The rows of x in one launch. A routed product pays for whole M blocks. One that passes the limit above can be
// described, but its weights and scratch would take hundreds of gigabytes.
int64_t modelled_tokens(const GemmPlan& plan, const Problem& problem);

}  // namespace nybble::impl::cuda
