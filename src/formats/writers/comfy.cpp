// ComfyUI. It describes each layer by JSON, in the header's _quantization_metadata or in a tensor of bytes.
#include "formats/writers/known_writers.hpp"

namespace nybble::impl::formats {
namespace {

constexpr std::string_view marker_suffix = ".comfy_quant";

// At first, a description was only the format's name.
LayerRecord comfy_record(const Config::Setting& description) {
  const Config keys = Config::within(description);
  LayerRecord record{keys.text("format").value_or(description.value), keys.integers("orig_shape")};
  if (keys.flag("convrot") == true || keys.flag("params.convrot") == true) {
    record.format += " with inputs that must be rotated as the model runs (convrot)";
  }
  return record;
}

// A marker that cannot be read costs only its own layer, which then has no record.
std::optional<Json> read_marker(const Tensor& marker) {
  try {
    return parse_json_object(marker.contents(), marker.name);
  } catch (const Error&) {
    return std::nullopt;
  }
}

void describe_comfy(Model& model, Writer& writer) {
  auto& records = writer.comfy.emplace();
  for (const std::string_view text : model.metadata_under("_quantization_metadata")) {
    model.config.add({{"_quantization_metadata", parse_json_object(text, "the header's _quantization_metadata")}});
  }
  for (const Config::Setting& layer : model.config.find_all("_quantization_metadata.layers.*")) {
    records.emplace(layer.name, comfy_record(layer));
  }

  Json markers = Json::object();
  for (const auto& [name, tensor] : model.tensors) {
    if (!name.ends_with(marker_suffix)) continue;
    if (auto marker = read_marker(tensor)) markers[name.substr(0, name.size() - marker_suffix.size())] = *marker;
  }
  model.config.add({{"comfy_quant", std::move(markers)}});
  for (const Config::Setting& layer : model.config.find_all("comfy_quant.*")) {
    records.emplace(layer.name, comfy_record(layer));
  }
}

bool has_comfy_signed(const Model& model) {
  return !model.metadata_under("_quantization_metadata").empty() || model.has_part("comfy_quant");
}

}  // namespace

const KnownWriter comfy_writer{
    .name = "ComfyUI",
    .has_signed = has_comfy_signed,
    .describe = describe_comfy,
    .keys = {.used = {"_quantization_metadata.layers.*.format|orig_shape|convrot|params",
                      "comfy_quant.*.format|orig_shape|convrot|params"},
             .harmless = {"_quantization_metadata.layers.*.full_precision_matrix_mult|orig_dtype|group_size|"
                          "convrot_groupsize|linear_dtype|per_row",
                          "comfy_quant.*.full_precision_matrix_mult|orig_dtype|group_size|convrot_groupsize|"
                          "linear_dtype|per_row"},
             .refused = {{"_quantization_metadata.format_version", unknown_layout, "1.0|1"}}}};

}  // namespace nybble::impl::formats
