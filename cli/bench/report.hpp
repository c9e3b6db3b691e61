#pragma once

#include <vector>

#include "bench/measure.hpp"
#include "commands.hpp"

namespace nybble::cli {

// As a table or as JSON, with the sums over each model's layer.
void print_report(const BenchArguments& arguments, const Device& device, bool show_launch,
                  const std::vector<Measurement>& results);

}  // namespace nybble::cli
