// Intel's AutoRound. Its own config says what the tensors of other formats mean. When it exports to one of those
// formats instead, it only adds keys to that one's config.
#include "formats/writers/known_writers.hpp"

namespace nybble::impl::formats {
namespace {

constexpr std::string_view auto_round_methods = "auto-round|auto_round|intel/auto-round";

bool mentions(std::string_view text, std::string_view word) { return text.find(word) != std::string::npos; }

// Before 0.5 the packing was in `backend`, and all with GPTQ in its name was version 1.
GptqLabel::Version gptq_version_of(const Config& config) {
  using enum GptqLabel::Version;
  if (const auto packing = config.text("packing_format")) {
    if (is_one_of(*packing, "auto_round|auto_round:gptqmodel|auto_round:exllamav2")) return v2;
    return *packing == "auto" || mentions(*packing, "gptq") ? v1 : unknown;
  }
  const std::string backend = config.text("backend").value_or("");
  if (mentions(backend, "gptq")) return v1;
  return mentions(backend, "round:exllamav2") || mentions(backend, "round:triton") ? v2 : unknown;
}

// What a data type makes of each kind of tensors; nothing, if it is never stored in them.
struct DataType {
  explicit DataType(const std::string& name) {
    if (mentions(name, "mx_fp") || mentions(name, "nv_fp")) {
      in_bytes = meaning::e2m1;
    } else if (mentions(name, "mx_int")) {
      in_bytes = meaning::mxint4;
    } else if (name.starts_with("nvfp4_v2")) {
      in_bytes = meaning::e5m3_scales;
    } else if (name.starts_with("int") || mentions(name, "rtn_int")) {
      in_words = meaning::uint4;
    } else if (!is_one_of(name, "float|fp|bf16|fp16") && !mentions(name, "fp8")) {
      in_words = in_bytes = fmt::format("AutoRound's data_type '{}'", name);
    }
  }

  std::optional<std::string> in_words;
  std::optional<std::string> in_bytes;
};

// A key of extra_config is a layer's name or else a regular expression. What it leaves out is as for the model.
PerModule<std::string> meanings_in(std::optional<std::string> DataType::*tensors, const Model& model) {
  const std::string usual = model.config.text("data_type").value_or("int");
  PerModule<std::string> meanings;
  if (const auto meaning = DataType(usual).*tensors) meanings.set_default(*meaning);
  for (const Config::Setting& entry : model.config.find_all("extra_config.*")) {
    const auto own = Config::within(entry).text("data_type");
    const auto meaning = DataType(own.value_or(usual)).*tensors;
    if (meaning && model.has_layer(entry.name)) {
      meanings.set(entry.name, *meaning);
    } else if (meaning && own) {
      meanings.set_where(wildcard_for_search(entry.name), *meaning);
    }
  }
  return meanings;
}

void describe_auto_round(Model& model, Writer& writer) {
  if (!is_one_of(method_of(model.config), auto_round_methods)) return;
  describe_integer_groups(model.config, writer);
  writer.gptq.version = gptq_version_of(model.config);
  writer.codes_in_words = meanings_in(&DataType::in_words, model);
  writer.codes_in_bytes = meanings_in(&DataType::in_bytes, model);
}

bool has_auto_round_signed(const Model& model) {
  return model.config.has("autoround_version|packing_format") || model.config.text("provider") == "auto-round";
}

}  // namespace

const KnownWriter auto_round_writer{
    .name = "AutoRound",
    .methods = auto_round_methods,
    .has_signed = has_auto_round_signed,
    .describe = describe_auto_round,
    .keys = {
        .used = {"autoround_version|provider|backend|data_type|group_size|sym|desc_act|static_groups",
                 "extra_config.*.data_type|group_size|sym"},
        .harmless =
            {// The tensors tell these.
             "bits|super_bits|super_group_size|scale_dtype|fmt|weight_block_size|fp8_dtype_flavor",
             "block_name_to_quantize|to_quant_block_names|quant_block_list|modules_in_block_to_quantize",
             "modules_to_not_convert|ignored_layers", "extra_config.*.bits|super_bits|super_group_size|scale_dtype",
             // How the codes were chosen.
             "iters|lr|minmax_lr|nsamples|n_samples|seqlen|batch_size|train_bs|gradient_accumulate_steps|dataset|amp",
             "enable_minmax_tuning|enable_norm_bias_tuning|enable_quanted_input|low_gpu_mem_usage|model_free",
             // For engines that also quantize activations or the KV cache.
             "act_bits|act_data_type|act_group_size|act_sym|act_dynamic|activation_scheme|attention_input_activations",
             "static_kv_dtype|static_kv_granularity|static_attention_dtype|static_attention_granularity",
             "extra_config.*.act_bits|act_data_type|act_group_size|act_sym|act_dynamic"},
        .refused = {
            {"rotation_config|rotation_configs|spinquant_config|hadamard_config", needs_rotation},
            {"extra_config.*.rotation_config|hadamard_config", needs_rotation},
            {"packing_format", unknown_layout,
             "auto|auto_round|auto_round:exllamav2|auto_round:gptqmodel|auto_round:auto_gptq|auto_round:gptq|"
             "auto_round:auto_awq|auto_round:awq|auto_round:llm_compressor|auto_round:fp8|"
             "auto_round:llm_compressor_nvfp4_e5m3|auto_round:fp8_static|auto_round:fake|auto_round:mlx|mlx"}}}};

}  // namespace nybble::impl::formats
