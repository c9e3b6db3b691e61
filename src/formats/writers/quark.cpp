// AMD's Quark. Its own config has a spec for the weights of the model, of types of layer, and of modules by wildcard.
// Its AWQ export has AWQ's config instead, with the order of the nibbles added.
#include "formats/writers/known_writers.hpp"

namespace nybble::impl::formats {
namespace {

// A spec has several stages where the scales, or the results of the first stage, are quantized in turn.
std::optional<std::string> meaning_in_words(const Config& spec) {
  const auto types = spec.texts("weight.dtype");
  if (!types.contains("int4") && !types.contains("uint4")) return std::nullopt;
  const std::string type = types.contains("int4") ? meaning::int4 : meaning::uint4;
  if (types.size() > 1) return fmt::format("Quark's {} in two stages", type);
  const std::string scheme = spec.text("weight.qscheme").value_or("per_group");
  if (scheme != "per_group") return fmt::format("Quark's {} {}", type, scheme);
  if (spec.integer("weight.ch_axis|axis") == 0) return fmt::format("Quark's {} in groups of outputs", type);
  if (spec.text("weight.zero_point_type") == "float32") return fmt::format("Quark's {} with float zero points", type);
  return type;
}

std::optional<std::string> meaning_in_bytes(const Config& spec) {
  const std::string type = spec.text("weight.dtype").value_or("");
  if (type.starts_with("fp6") || is_one_of(type, "uint2|int3|uint8")) return "Quark's " + type;
  if (type != "fp4") return std::nullopt;
  if (spec.text("weight.scale_format") == "e5m3" || spec.texts("weight.dtype").contains("fp8_e5m3")) {
    return meaning::e5m3_scales;
  }
  if (spec.integer("weight.ch_axis|axis") == 0) return "Quark's fp4 in groups of outputs";
  return meaning::e2m1;
}

PerModule<std::string> meanings_by(decltype(meaning_in_words)& meaning_of, const Config& config) {
  PerModule<std::string> meanings;
  const auto each_spec = [&](std::string_view key, const auto& note) {
    for (const Config::Setting& spec : config.find_all(key)) {
      if (const auto meaning = meaning_of(Config::within(spec))) note(spec.name, *meaning);
    }
  };
  each_spec("global_quant_config",
            [&](const std::string&, const std::string& meaning) { meanings.set_default(meaning); });
  // No file tells a module's type.
  each_spec("layer_type_quant_config.*", [&](const std::string& type, const std::string& meaning) {
    type == "Linear" ? meanings.set_default(meaning) : meanings.set_where(std::nullopt, meaning);
  });
  each_spec("layer_quant_config.*", [&](const std::string& name, const std::string& meaning) {
    name.find_first_of("*?[") == std::string::npos ? meanings.set(name, meaning) : meanings.set_where(name, meaning);
  });
  return meanings;
}

void describe_quark(Model& model, Writer& writer) {
  const Config& config = model.config;
  if (const auto method = config.has("pack_method") ? config.text("pack_method") : config.text("export.pack_method")) {
    writer.awq.order = method == "order" ? NibbleOrder::ascending : NibbleOrder::evens_then_odds;
  }
  writer.may_scale_activations = true;
  writer.awq.may_be_signed = method_of(config) != "quark";
  if (method_of(config) != "quark") return;
  writer.codes_in_words = meanings_by(meaning_in_words, config);
  const bool has_specs =
      config.has("global_quant_config.weight") || config.has("layer_quant_config|layer_type_quant_config.*.weight");
  if (has_specs) writer.codes_in_bytes = meanings_by(meaning_in_bytes, config);
}

bool has_quark_signed(const Model& model) {
  return model.config.has("pack_method") || model.config.has("export.pack_method");
}

}  // namespace

const KnownWriter quark_writer{
    .name = "Quark",
    .methods = "quark",
    .has_signed = has_quark_signed,
    .describe = describe_quark,
    .keys = {
        .used = {"global_quant_config.weight.dtype|qscheme|ch_axis|axis|scale_format|zero_point_type",
                 "layer_quant_config|layer_type_quant_config.*.weight.dtype|qscheme|ch_axis|axis",
                 "layer_quant_config|layer_type_quant_config.*.weight.scale_format|zero_point_type"},
        .harmless =
            {// The tensors tell these.
             "exclude|version", "export.weight_format",
             "global_quant_config.weight.group_size|block_size|symmetric|scale_type|mx_element_dtype|is_scale_quant",
             "layer_quant_config|layer_type_quant_config.*.weight.group_size|block_size|symmetric|scale_type",
             "layer_quant_config|layer_type_quant_config.*.weight.mx_element_dtype|is_scale_quant",
             // How the codes were chosen.
             "quant_mode|algo_config", "export.weight_merge_groups",
             "global_quant_config.weight.is_dynamic|dynamic|round_method|observer_cls",
             "global_quant_config.weight.scale_calculation_mode|enable_buffer_reuse|max_input_numel",
             "layer_quant_config|layer_type_quant_config.*.weight.is_dynamic|dynamic|round_method|observer_cls",
             "layer_quant_config|layer_type_quant_config.*.weight.scale_calculation_mode",
             "layer_quant_config|layer_type_quant_config.*.weight.enable_buffer_reuse|max_input_numel",
             // For engines that also quantize activations or the KV cache. A quantized bias shows in its tensors.
             "global_quant_config.input_tensors|output_tensors|bias|target_device",
             "layer_quant_config|layer_type_quant_config.*.input_tensors|output_tensors|bias|target_device",
             "kv_cache_quant_config|kv_cache_post_rope|softmax_quant_spec", "export.kv_cache_group|min_kv_scale"},
        .refused = {{"algo_config.online_r1_rotation|r3|r4", needs_rotation},
                    {"algo_config.name", "such a model may need more than products, as a rotation or a correction",
                     "awq|gptq|gptaq|qronos|autoround|smooth|autosmoothquant|rotation"},
                    {"pack_method", unknown_layout, "order|reorder"},
                    {"export.pack_method", unknown_layout, "order|reorder"}}}};

}  // namespace nybble::impl::formats
