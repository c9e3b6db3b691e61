#pragma once

#include <string>

#include "core/forced_plan.hpp"
#include "cuda/plan/plan.hpp"

namespace nybble::impl::cuda {

std::string describe(Gpu gpu);
Gpu read_gpu(const std::string& text);

// In the form that can be forced.
std::string describe(const Plan& plan);

// What is not given stays 0, for make_plan to choose.
Plan read_forced(const ForcedPlan& forced);

}  // namespace nybble::impl::cuda
