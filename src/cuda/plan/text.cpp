// Plans as tests and benchmarks see and force them.
#include "cuda/plan/text.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <string_view>
#include <vector>

#include "core/error.hpp"

namespace nybble::impl::cuda {
namespace {

// A setting that only one method has also forces that method.
struct Setting {
  std::string_view name;
  int DecodePlan::*of_decode;
  int GemmPlan::*of_gemm;
  int most;
};

constexpr std::array<Setting, 13> settings{{
    {"slab", nullptr, &GemmPlan::slab_rows, 256},
    {"tiles", nullptr, &GemmPlan::warp_tiles, strip_tiles},
    {"warpgroups", nullptr, &GemmPlan::warpgroups, 4},
    {"bands", nullptr, &GemmPlan::bands, 1 << 24},
    {"split", &DecodePlan::split, &GemmPlan::split, max_split},
    {"residents", nullptr, &GemmPlan::residents, 3},
    {"strips", &DecodePlan::band_strips, nullptr, max_multiply_warps},
    {"phases", &DecodePlan::phases, nullptr, max_multiply_warps},
    {"stage_chunks", &DecodePlan::stage_chunks, nullptr, 32},
    {"stages", &DecodePlan::stages, &GemmPlan::stages, max_stages},
    {"window", &DecodePlan::window, nullptr, max_stages},
    {"x_warps", &DecodePlan::x_warps, nullptr, max_block_warps - 2},
    {"prepare_x", &DecodePlan::prepare_x, &GemmPlan::prepare_x, 1},
}};

std::vector<std::string_view> setting_names() {
  std::vector<std::string_view> names(settings.size());
  std::ranges::transform(settings, names.begin(), &Setting::name);
  return names;
}

}  // namespace

Plan read_forced(const ForcedPlan& forced) {
  const auto kernel = static_cast<Kernel>(std::ranges::find(kernel_names, forced.kernel) - kernel_names.begin());
  Plan fixed{kernel, 0};
  for (const auto& [name, value] : forced.settings) {
    const auto* setting = std::ranges::find(settings, name, &Setting::name);
    require(kernel != Kernel::plain, "the plan has the setting '{}', but the kernel plain takes none", name);
    require(setting != settings.end(), "the plan has the unknown setting '{}'; the kernel {} takes {}", name,
            forced.kernel, fmt::join(setting_names(), ", "));
    require(value >= 1 && value <= setting->most, "the plan has {}={}; it must be from 1 to {}", name, value,
            setting->most);
    if (setting->of_decode != nullptr) fixed.decode.*setting->of_decode = value;
    if (setting->of_gemm != nullptr) fixed.gemm.*setting->of_gemm = value;
    if (setting->of_decode != nullptr && setting->of_gemm != nullptr) continue;
    const Method method = setting->of_gemm != nullptr ? Method::gemm : Method::decode;
    require(fixed.method == Method::none || fixed.method == method,
            "the plan has '{}' beside a setting of the other method; give those of decode or those of the GEMM", name);
    fixed.method = method;
  }
  require(fixed.gemm.split <= 1 || has_clusters(kernel), "the plan has split={}, but the kernel {} cannot split K",
          fixed.gemm.split, forced.kernel);
  return fixed;
}

std::string describe(const Plan& plan) {
  std::string text = kernel_names[static_cast<size_t>(plan.kernel)];
  for (const Setting& setting : settings) {
    int value = 0;
    if (plan.method == Method::decode && setting.of_decode != nullptr) value = plan.decode.*setting.of_decode;
    if (plan.method == Method::gemm && setting.of_gemm != nullptr) value = plan.gemm.*setting.of_gemm;
    if (value != 0) text += fmt::format(" {}={}", setting.name, value);
  }
  return text;
}

}  // namespace nybble::impl::cuda
