#include "formats/modules.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>

namespace nybble::impl::formats {
namespace {

// For engines that also quantize activations or the KV cache. nybble takes x as it comes.
constexpr auto activation_statistics = std::to_array<std::string_view>(
    {"input_scale", "input_scale_2", "input_zero_point", "input_global_scale", "output_scale", "output_scale_2",
     "output_zero_point", "k_scale", "v_scale", "k_bias", "v_bias", "activation_scale"});

// A router's own tensors, which act on its outputs. They are entries by themselves, though named like its parts.
bool is_for_routing(std::string_view name) {
  constexpr auto endings = std::to_array<std::string_view>({".e_score_correction_bias", ".expert_bias", ".tid2eid"});
  return std::ranges::any_of(endings, [&](std::string_view ending) { return name.ends_with(ending); });
}

[[noreturn]] void refuse(const Tensor& tensor, std::string_view type, const Shape& shape) {
  fail(NYBBLE_BAD_FILE, "tensor '{}' is {}; it must be {} [{}]", tensor.name, tensor.type_and_shape(), type,
       fmt::join(shape, ", "));
}

[[noreturn]] void refuse_extra(const Tensor& tensor) {
  const std::string& name = tensor.name;
  const char* effect =
      name.ends_with("pre_quant_scale") || name.ends_with("act_pre_scale") ? "by which x must first be multiplied"
      : name.ends_with("rotation") || name.ends_with("hadamard_matrix")    ? "by which x must first be rotated"
                                                                           : "whose effect on the product is unknown";
  fail(NYBBLE_UNSUPPORTED, "it has a tensor '{}' {}", name, effect);
}

struct Place {
  std::string stem;
  std::string part;
};

// gpt-oss joins its parts on with underscores: "down_proj_blocks", or in its first form "mlp2_weight.blocks".
std::optional<Place> place_in_gpt_oss(const std::string& name, const Tensors& tensors) {
  for (const std::string joint : {"_", "_weight."}) {
    for (const std::string part : {"blocks", "scales", "bias"}) {
      const std::string ending = (part == "bias" ? "_" : joint) + part;
      if (!name.ends_with(ending)) continue;
      const std::string stem = name.substr(0, name.size() - ending.size());
      if (tensors.contains(fmt::format("{}{}blocks", stem, joint))) return Place{stem, part};
    }
  }
  return std::nullopt;
}

// "a.b.qweight" is part "qweight" of "a.b", and "a.b.weight.absmax" is its part "weight.absmax".
Place place_of(const Tensor& tensor, const Tensors& tensors) {
  const std::string& name = tensor.name;
  if (tensor.in_blocks && !name.ends_with(".weight")) return {name, "weight"};
  if (is_for_routing(name)) return {name, ""};
  if (auto place = place_in_gpt_oss(name, tensors)) return *place;
  const size_t dot = std::min({name.rfind(".weight."), name.rfind(".input_quantizer."), name.rfind('.')});
  if (dot == std::string::npos) return {"", name};
  return {name.substr(0, dot), name.substr(dot + 1)};
}

// Quantizers and observers hold only what calibration saw.
const Tensor* first_nested(const std::string& stem, const Module& module, const Tensors& tensors) {
  const std::string prefix = stem + ".";
  for (auto at = tensors.lower_bound(prefix); at != tensors.end() && at->first.starts_with(prefix); ++at) {
    const std::string_view part = std::string_view(at->first).substr(prefix.size());
    const std::string_view child = part.substr(0, part.find('.'));
    const bool is_statistic = child.ends_with("_quantizer") || child.ends_with("_observer");
    if (module.find(part) == nullptr && !is_statistic && !is_for_routing(at->first)) return &at->second;
  }
  return nullptr;
}

}  // namespace

const Tensor* Module::find(std::string_view part) const {
  const auto found = parts.find(part);
  return found != parts.end() ? found->second : nullptr;
}

const Tensor& Module::get(std::string_view part) const {
  const Tensor* tensor = find(part);
  if (tensor == nullptr) fail(NYBBLE_BAD_FILE, "its {} tensor is missing", part);
  return *tensor;
}

const Tensor& Module::get(std::string_view part, std::string_view type, const Shape& shape) const {
  const Tensor& tensor = get(part);
  if (tensor.type != type || tensor.shape != shape) refuse(tensor, type, shape);
  return tensor;
}

const Tensor& Module::get_floats(std::string_view part, const Shape& shape) const {
  const Tensor& tensor = get(part);
  if (!tensor.float_type() || tensor.shape != shape) refuse(tensor, "F16, BF16 or F32", shape);
  return tensor;
}

void Module::allow_only(std::initializer_list<std::string_view> known) const {
  for (const auto& [part, tensor] : parts) {
    if (part == "bias" || std::ranges::count(known, part) != 0 ||
        std::ranges::count(activation_statistics, part) != 0) {
      continue;
    }
    refuse_extra(*tensor);
  }
  if (nested != nullptr) refuse_extra(*nested);
}

std::vector<Module> modules_of(const Tensors& tensors) {
  std::map<std::string, Module> by_stem;
  for (const auto& [name, tensor] : tensors) {
    const auto [stem, part] = place_of(tensor, tensors);
    if (const auto [first, added] = by_stem[stem].parts.emplace(part, &tensor); !added) {
      fail(NYBBLE_BAD_FILE, "tensors '{}' and '{}' in {} name the same layer", first->second->name, name,
           tensor.file->name());
    }
  }
  std::vector<Module> modules;
  modules.reserve(by_stem.size());
  for (auto& [stem, module] : by_stem) {
    module.stem = stem;
    module.nested = first_nested(stem, module, tensors);
    modules.push_back(std::move(module));
  }
  return modules;
}

}  // namespace nybble::impl::formats
