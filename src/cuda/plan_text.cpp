// Plans as tests and benchmarks see and force them.
#include "cuda/plan_text.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <string_view>
#include <vector>

#include "core/error.hpp"

namespace nybble::impl::cuda {
namespace {

struct Setting {
  std::string_view name;
  int DecodePlan::*member;
  int most;
};

constexpr std::array<Setting, 8> settings{{
    {"split", &DecodePlan::split, max_split},
    {"strips", &DecodePlan::band_strips, max_multiply_warps},
    {"phases", &DecodePlan::phases, max_multiply_warps},
    {"stage_chunks", &DecodePlan::stage_chunks, 32},
    {"stages", &DecodePlan::stages, max_stages},
    {"window", &DecodePlan::window, max_stages},
    {"x_warps", &DecodePlan::x_warps, max_block_warps - 2},
    {"prepare_x", &DecodePlan::prepare_x, 1},
}};

std::vector<std::string_view> setting_names() {
  std::vector<std::string_view> names(settings.size());
  std::ranges::transform(settings, names.begin(), &Setting::name);
  return names;
}

}  // namespace

Plan read_forced(const ForcedPlan& forced) {
  const auto kernel = static_cast<Kernel>(std::ranges::find(kernel_names, forced.kernel) - kernel_names.begin());
  DecodePlan fixed;
  for (const auto& [name, value] : forced.settings) {
    const auto* setting = std::ranges::find(settings, name, &Setting::name);
    require(kernel != Kernel::plain, "the plan has the setting '{}', but the kernel plain takes none", name);
    require(setting != settings.end(), "the plan has the unknown setting '{}'; the kernel {} takes {}", name,
            forced.kernel, fmt::join(setting_names(), ", "));
    require(value >= 1 && value <= setting->most, "the plan has {}={}; it must be from 1 to {}", name, value,
            setting->most);
    fixed.*setting->member = value;
  }
  require(fixed.split == 0 || std::has_single_bit(static_cast<unsigned>(fixed.split)),
          "the plan has split={}; it must be a power of two", fixed.split);
  require(fixed.split <= 1 || kernel == Kernel::hopper, "the plan has split={}, but only the kernel hopper can split K",
          fixed.split);
  return {kernel, 0, fixed};
}

std::string describe(const Plan& plan) {
  std::string text = kernel_names[static_cast<size_t>(plan.kernel)];
  for (const Setting& setting : settings) {
    if (const int value = plan.decode.*setting.member; value != 0) text += fmt::format(" {}={}", setting.name, value);
  }
  return text;
}

}  // namespace nybble::impl::cuda
