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

constexpr auto signatures = std::to_array<Signature>(
    {{"bitsandbytes 8-bit", "SCB"}, {"HQQ", "W_q"}, {"EXL2", "q_invperm"}, {"EXL3", "trellis"}});

std::optional<std::string> format_of(const Module& module) {
  for (const auto& [part, tensor] : module.parts) {
    for (const Signature& signature : signatures) {
      if (part.ends_with(signature.ending)) return signature.format;
    }
  }
  if (const Tensor* codes = module.find("B"); codes != nullptr && codes->type == "I32") return "Marlin";
  const Tensor* weight = module.find("weight");
  if (weight == nullptr || weight->shape.size() < 2 || reads_as_numbers(*weight)) return {};
  return weight->type;
}

}  // namespace

bool recognize_other(const Module& module, const Config& /*config*/, Layer& layer) {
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
  fail(NYBBLE_UNSUPPORTED, "it is quantized as {}", *format);
}

}  // namespace nybble::impl::formats
