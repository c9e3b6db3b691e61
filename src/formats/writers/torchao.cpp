// PyTorch's torchao. Under each tensor's name, the header has JSON with its class and attributes. That decides, so the
// config, which is the recipe, is not read.
#include "formats/writers/known_writers.hpp"

namespace nybble::impl::formats {
namespace {

LayerRecord torchao_record(const Config::Setting& description) {
  const Config keys = Config::within(description);
  const Json& type = member(*description.json, "_type");
  LayerRecord record{.format = type.is_string() ? type.get<std::string>() : "",
                     .shape = keys.integers("_data.shape"),
                     .block = keys.integers("_data.block_size"),
                     .tiled_scales = keys.flag("_data.is_swizzled_scales") == true};
  if (const auto element = keys.text("_data.target_dtype|elem_dtype._data")) record.format += " of " + *element;
  return record;
}

void describe_torchao(Model& model, Writer& writer) {
  constexpr std::string_view suffix = ".weight";
  Json descriptions = Json::object();
  for (const auto& [name, text] : model.metadata) {
    if (!name.ends_with(suffix)) continue;
    const std::string stem = name.substr(0, name.size() - suffix.size());
    if (!model.tensors.contains(stem + "._weight_qdata")) continue;
    descriptions[stem] = parse_json_object(text, fmt::format("the header's description of '{}'", name));
  }
  model.config.add({{"__metadata__", std::move(descriptions)}});
  for (const Config::Setting& layer : model.config.find_all("__metadata__.*")) {
    writer.torchao.emplace(layer.name, torchao_record(layer));
  }
}

bool has_torchao_signed(const Model& model) { return model.has_part("_weight_qdata"); }

}  // namespace

const KnownWriter torchao_writer{
    .name = "torchao",
    .methods = "torchao",
    .has_signed = has_torchao_signed,
    .describe = describe_torchao,
    .keys = {
        .used = {"__metadata__.*._type",
                 "__metadata__.*._data.shape|block_size|target_dtype|elem_dtype|is_swizzled_scales"},
        .harmless = {"quant_type|quant_type_kwargs|modules_to_not_convert",
                     "include_input_output_embeddings|untie_embedding_weights", "__metadata__.*._tensor_data_names",
                     // For activations, and for the choice of torchao's kernel.
                     "__metadata__.*._data.dtype|orig_dtype|_orig_dtype|activation_dtype|activation_quantization|"
                     "act_quant_kwargs|kernel_preference|use_triton_kernel|mm_config|reduce_range"}}};

}  // namespace nybble::impl::formats
