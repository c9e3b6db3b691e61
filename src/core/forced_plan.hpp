// A kernel, and any of its settings, chosen by a test or benchmark in place of the backend's plan.
#pragma once

#include <map>
#include <span>
#include <string>

namespace nybble::impl {

struct ForcedPlan {
  std::string kernel;
  std::map<std::string, int> settings;
};

// Reads "kernel setting=value ...". Which settings exist is for the backend to check.
ForcedPlan parse_forced_plan(const std::string& text, std::span<const char* const> kernel_names);

}  // namespace nybble::impl
