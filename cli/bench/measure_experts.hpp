#pragma once

#include "bench/measure.hpp"

namespace nybble::cli {

// As `measure`, for the whole block of a model's experts, with uniform and with skewed routing.
std::vector<Measurement> measure_experts(const Workload& workload, const BenchSettings& settings, const Device& device,
                                         Timer& timer, Progress& progress);

}  // namespace nybble::cli
