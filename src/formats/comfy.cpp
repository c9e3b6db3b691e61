// ComfyUI's NVFP4 has ModelOpt's names and formula, but the first code of a byte in its high nibble, and its scales in
// tiles. N and K are padded to multiples of 16.
#include <fmt/ranges.h>

#include <algorithm>

#include "formats/dense.hpp"
#include "formats/fp4.hpp"

namespace nybble::impl::formats {
namespace {

constexpr int64_t comfy_padding = 16;

// The header's names may lack a prefix that the tensors have, such as "model.diffusion_model".
const LayerRecord* find_comfy_record(const std::map<std::string, LayerRecord>& records, std::string name) {
  for (;; name.erase(0, name.find('.') + 1)) {
    if (const auto found = records.find(name); found != records.end()) return &found->second;
    if (name.find('.') == std::string::npos) return nullptr;
  }
}

bool is_padded_to(int64_t size, int64_t stored) { return size <= stored && size > stored - comfy_padding; }

// ComfyUI itself takes the shape from the model. Some converters record it, and a bias tells N.
Shape shape_before_padding(const Module& module, const LayerRecord& record, const Layer& layer) {
  if (layer.shape.size() != 2) return {};
  if (!record.shape.empty()) {
    if (std::ranges::equal(record.shape, layer.shape, is_padded_to)) return record.shape;
    fail(NYBBLE_BAD_FILE, "its orig_shape is [{}], but its codes are [{}]", fmt::join(record.shape, ", "),
         fmt::join(layer.shape, ", "));
  }
  const Tensor* bias = module.find("bias");
  const bool tells_n = bias != nullptr && bias->shape.size() == 1 && is_padded_to(bias->shape[0], layer.n());
  return tells_n ? Shape{bias->shape[0], layer.k()} : Shape{};
}

}  // namespace

bool recognize_comfy(const Module& module, const Writer& writer, Layer& layer) {
  const Tensor* weight = module.find("weight");
  // ModelOpt's export for ComfyUI has the same header, and its own order of nibbles.
  if (!writer.comfy || writer.may_tile_scales || weight == nullptr) return false;
  if (reads_as_numbers(*weight) || weight->shape.size() < 2) return false;
  layer.format = "ComfyUI";
  const LayerRecord* record = find_comfy_record(*writer.comfy, module.stem);
  if (record == nullptr || record->format.empty()) {
    if (weight->type != "U8" || module.find("weight_scale") == nullptr) return false;
    fail(NYBBLE_BAD_FILE, "neither the header nor JSON in a comfy_quant tensor gives its format");
  }
  if (record->format != "nvfp4") {
    layer.format = fmt::format("ComfyUI {}", record->format.substr(0, record->format.find(' ')));
    fail(NYBBLE_UNSUPPORTED, "it is ComfyUI's {}", record->format);
  }
  layer.format += " NVFP4";
  layer.set_shape(unpacked_shape(module.get("weight", "U8", weight->shape), 2));
  module.allow_only({"weight", "weight_scale", "weight_scale_2", "comfy_quant"});
  set_fp4_reader(nvfp4,
                 {.codes = *weight,
                  .subscales = module.get("weight_scale"),
                  .global_scale = &module.get("weight_scale_2"),
                  .high_nibble_first = true,
                  .tiled_subscales = true,
                  .true_shape = shape_before_padding(module, *record, layer)},
                 layer);
  return true;
}

}  // namespace nybble::impl::formats
