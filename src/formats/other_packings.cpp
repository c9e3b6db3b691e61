// Quantized layers that nybble does not read. Knowing them gives a refusal a name, and keeps their packed bytes from
// being listed as dense weights.
#include <algorithm>
#include <array>

#include "formats/dense.hpp"
#include "formats/packing.hpp"

namespace nybble::impl::formats {
namespace {

struct Signature {
  const char* format;
  std::string_view ending;  // of a part that gives the format away
};

constexpr auto signatures = std::to_array<Signature>({{"bitsandbytes 8-bit", "SCB"},
                                                      {"HQQ", "W_q"},
                                                      {"EXL2", "q_invperm"},
                                                      {"EXL3", "trellis"},
                                                      {"torchao", "qdata"},
                                                      {"sparse compressed-tensors", "bitmask"}});

// Indices and masks are I64 or BOOL.
bool may_hold_codes(const Tensor& tensor) {
  return !tensor.float_type() && tensor.type != "F64" && tensor.type != "I64" && tensor.type != "BOOL";
}

// Stacks of experts are often not called "weight", and their scales are named after them.
bool has_scales_for(const Module& module, const std::string& part) {
  return std::ranges::any_of(std::array{"_scale", "_scales", "_scale_inv", "_weight_scale"},
                             [&](const char* ending) { return module.find(part + ending) != nullptr; });
}

std::optional<std::string> format_of(const Module& module) {
  for (const auto& [part, tensor] : module.parts) {
    for (const Signature& signature : signatures) {
      if (part.ends_with(signature.ending)) return signature.format;
    }
    if (tensor->shape.size() >= 2 && may_hold_codes(*tensor) && has_scales_for(module, part)) return tensor->type;
  }
  if (const Tensor* codes = module.find("B"); codes != nullptr && codes->type == "I32") return "Marlin";
  const Tensor* weight = module.find("weight");
  if (weight == nullptr || weight->shape.size() < 2 || reads_as_numbers(*weight)) return {};
  return weight->type;
}

}  // namespace

bool may_be_quantized(const Module& module) {
  const Tensor* weight = module.find("weight");
  const bool has_matrix = weight != nullptr && weight->shape.size() >= 2;
  return std::ranges::any_of(module.parts, [&](const auto& named) {
    return may_hold_codes(*named.second) || (has_matrix && named.second != weight && !named.first.ends_with("bias"));
  });
}

bool recognize_other(const Module& module, const Writer& /*writer*/, Layer& layer) {
  if (const Tensor* weight = module.find("weight");
      weight != nullptr && weight->in_blocks && !reads_as_numbers(*weight)) {
    layer.format = weight->type;
    layer.shape = weight->shape;
    fail(NYBBLE_UNSUPPORTED, "tensor '{}' is stored as {}", weight->name, weight->type);
  }
  if (module.find("qweight") != nullptr || module.find("qzeros") != nullptr) {
    const std::string qweight = module.get("qweight").type_and_shape();
    fail(NYBBLE_UNSUPPORTED, "its qweight is {} and its scales are {}, which is neither GPTQ nor AWQ", qweight,
         module.get("scales").type_and_shape());
  }
  const auto format = format_of(module);
  if (!format) return false;
  layer.format = *format;
  fail(NYBBLE_UNSUPPORTED, "it is quantized as {}{}", *format,
       *format == "F8_E4M3" ? ", without a weight_scale or weight_scale_inv that fits" : "");
}

}  // namespace nybble::impl::formats
