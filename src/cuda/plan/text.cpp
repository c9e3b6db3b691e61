// Plans and GPUs as tests and benchmarks see them.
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
  int GemvPlan::*of_gemv;
  int GemmPlan::*of_gemm;
  int most;
};

constexpr std::array<Setting, 15> settings{{
    {"fp8", nullptr, &GemmPlan::fp8, 1},
    {"block_m", nullptr, &GemmPlan::block_m, 256},
    {"warp_tiles", nullptr, &GemmPlan::warp_tiles, strip_tiles},
    {"warpgroups", nullptr, &GemmPlan::warpgroups, 4},
    {"n_blocks", nullptr, &GemmPlan::n_blocks, 1 << 24},
    {"split_k", &GemvPlan::split_k, &GemmPlan::split_k, max_split_k},
    {"ctas_per_sm", nullptr, &GemmPlan::ctas_per_sm, max_ctas_per_sm},
    {"cta_strips", &GemvPlan::cta_strips, nullptr, max_consumer_warps},
    {"k_warps", &GemvPlan::k_warps, nullptr, max_consumer_warps},
    {"stage_chunks", &GemvPlan::stage_chunks, nullptr, 32},
    {"stages", &GemvPlan::stages, &GemmPlan::stages, max_stages},
    {"window", &GemvPlan::window, nullptr, max_stages},
    {"weight_warps", &GemvPlan::weight_warps, nullptr, max_weight_warps},
    {"x_warps", &GemvPlan::x_warps, nullptr, max_cta_warps - 2},
    {"prepare_x", &GemvPlan::prepare_x, &GemmPlan::prepare_x, 1},
}};

std::vector<std::string_view> setting_names() {
  std::vector<std::string_view> names(settings.size());
  std::ranges::transform(settings, names.begin(), &Setting::name);
  return names;
}

// Calls visit(name, value) for all but the architecture.
template <class Visit>
void for_each_fact(Gpu& gpu, const Visit& visit) {
  visit("sms", gpu.sms);
  visit("shared_bytes", gpu.shared_bytes);
  visit("memory_bytes_per_clock", gpu.memory_bytes_per_clock);
  visit("megahertz", gpu.megahertz);
  for (int ctas = 1; ctas <= max_ctas_per_sm; ++ctas) {
    for (int size = 2; size <= max_split_k; ++size) {
      visit(fmt::format("clusters_of_{}_at_{}_per_sm", size, ctas), gpu.clusters[ctas - 1][size - 2]);
    }
  }
}

Arch arch_called(std::string_view name) {
  return static_cast<Arch>(std::ranges::find(arch_names, name) - arch_names.begin());
}

}  // namespace

std::string describe(Gpu gpu) {
  std::string text = arch_names[static_cast<size_t>(gpu.arch)];
  for_each_fact(gpu, [&](const std::string& name, int value) { text += fmt::format(" {}={}", name, value); });
  return text;
}

Gpu read_gpu(const std::string& text) {
  const ForcedPlan facts = parse_forced_plan(text, arch_names);
  Gpu gpu{};
  gpu.arch = arch_called(facts.kernel);
  for_each_fact(gpu, [&](const std::string& name, int& value) {
    require(facts.settings.contains(name), "the facts of the GPU lack {}", name);
    value = facts.settings.at(name);
  });
  require(std::min({gpu.sms, gpu.shared_bytes, gpu.memory_bytes_per_clock, gpu.megahertz}) > 0,
          "the GPU's SMs, shared memory, bandwidth and clock must be positive");
  return gpu;
}

Plan read_forced(const ForcedPlan& forced) {
  const auto arch = arch_called(forced.kernel);
  Plan fixed{arch, 0};
  for (const auto& [name, value] : forced.settings) {
    const auto* setting = std::ranges::find(settings, name, &Setting::name);
    require(arch != Arch::fallback, "the plan has the setting '{}', but the fallback takes none", name);
    require(setting != settings.end(), "the plan has the unknown setting '{}'; {} takes {}", name, forced.kernel,
            fmt::join(setting_names(), ", "));
    require(value >= 1 && value <= setting->most, "the plan has {}={}; it must be from 1 to {}", name, value,
            setting->most);
    if (setting->of_gemv != nullptr) fixed.gemv.*setting->of_gemv = value;
    if (setting->of_gemm != nullptr) fixed.gemm.*setting->of_gemm = value;
    if (setting->of_gemv != nullptr && setting->of_gemm != nullptr) continue;
    const Method method = setting->of_gemm != nullptr ? Method::gemm : Method::gemv;
    require(fixed.method == Method::none || fixed.method == method,
            "the plan has '{}' beside a setting of the other method; give those of the GEMV or those of the GEMM",
            name);
    fixed.method = method;
  }
  return fixed;
}

std::string describe(const Plan& plan) {
  std::string text = arch_names[static_cast<size_t>(plan.arch)];
  for (const Setting& setting : settings) {
    int value = 0;
    if (plan.method == Method::gemv && setting.of_gemv != nullptr) value = plan.gemv.*setting.of_gemv;
    if (plan.method == Method::gemm && setting.of_gemm != nullptr) value = plan.gemm.*setting.of_gemm;
    if (value != 0) text += fmt::format(" {}={}", setting.name, value);
  }
  return text;
}

}  // namespace nybble::impl::cuda
