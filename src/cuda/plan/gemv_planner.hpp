#pragma once

#include <optional>

#include "cuda/plan/plan.hpp"

namespace nybble::impl::cuda {

// The fastest plan, by gemv_model.hpp, of those that have the settings in `fixed` that are not 0. Only such settings
// can leave none.
std::optional<GemvPlan> plan_gemv(GemvPlan fixed, const Problem& problem, const Gpu& gpu);

}  // namespace nybble::impl::cuda
