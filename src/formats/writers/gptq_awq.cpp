// The configs of AutoGPTQ, AutoAWQ, GPTQModel, optimum and transformers, which have borrowed each other's keys.
#include <algorithm>

#include "formats/writers/known_writers.hpp"

namespace nybble::impl::formats {
namespace {

// Whether the model has this setting, and no module another.
bool is_everywhere(const Config& config, const std::string& key, bool value) {
  return config.flag(key) == value && !config.flags(key).contains(!value) &&
         !config.flags("dynamic|extra_config.*." + key).contains(!value);
}

void describe_gptq(Model& model, Writer& writer) {
  const Config& config = model.config;
  describe_integer_groups(config, writer);
  if (config.empty() || method_of(config) == "awq") return;
  const std::string format = config.flag("is_marlin_format").value_or(false)
                                 ? "marlin"
                                 : config.text("checkpoint_format|format").value_or("gptq");
  if (format == "gptq") {
    writer.gptq.version = GptqLabel::Version::v1;
  } else if (is_one_of(format, "gptq_v2|gptq_p")) {  // the planes of gptq_p show only at other widths
    writer.gptq.version = GptqLabel::Version::v2;
  } else {
    writer.gptq.other_layout = format;
  }
}

void describe_awq(Model& model, Writer& writer) {
  const Config& config = model.config;
  writer.may_scale_activations = writer.may_scale_activations || method_of(config) == "awq";
  writer.awq.symmetric = config.flag("zero_point") == false;
  const std::string layout =
      config.text("backend") == "llm-awq" ? "llm-awq" : config.text("version|format").value_or("gemm");
  // Without a method, these keys may be those of GPTQ.
  const bool is_awq = method_of(config) == "awq" || config.has("zero_point");
  if (is_awq && layout != "gemm") writer.awq.other_layout = layout;
}

// It signs as "gptqmodel:1.2.3".
bool has_gptqmodel_signed(const Model& model) {
  return std::ranges::any_of(model.config.texts("meta.quantizer"),
                             [](const std::string& signature) { return signature.starts_with("gptqmodel:"); });
}

// It has borrowed since 0.9.
void describe_gptqmodel(Model& model, Writer& writer) {
  writer.gptq.borrows = std::ranges::none_of(model.config.texts("meta.quantizer"), [](const std::string& signature) {
    return signature.starts_with("gptqmodel:0.") && !signature.starts_with("gptqmodel:0.9");
  });
}

}  // namespace

void describe_integer_groups(const Config& config, Writer& writer) {
  writer.group_sizes.of_model = config.integer("group_size|q_group_size");
  for (const char* key : {"group_size|q_group_size", "dynamic|extra_config.*.group_size"}) {
    for (const int64_t size : config.integers(key)) writer.group_sizes.of_modules.insert(size);
  }
  writer.gptq.symmetric = !is_everywhere(config, "sym", false);
  writer.gptq.always_symmetric = is_everywhere(config, "sym", true);
  writer.gptq.needs_index = is_everywhere(config, "desc_act", true) && config.flag("static_groups") != true;
}

const KnownWriter gptq_writer{
    .name = "GPTQ",
    .methods = "gptq|awq",  // AWQ's config may have all of these keys too
    .describe = describe_gptq,
    .keys = {.used = {"checkpoint_format|format|is_marlin_format", "group_size|q_group_size|sym|desc_act|static_groups",
                      "dynamic.*.group_size|sym|desc_act", "meta.quantizer"},
             .harmless =
                 {// The tensors tell these.
                  "bits|w_bit|wbits|dynamic_bits|pack_dtype|scale_dtype|lm_head",
                  "block_name_to_quantize|modules_in_block_to_quantize|modules_to_not_convert",
                  "dynamic.*.bits|pack_dtype|scale_dtype",
                  // How the codes were chosen.
                  "damp_percent|damp_auto_increment|true_sequential|act_group_aware|group_aware_reordering|hyb_act|mse",
                  "dataset|tokenizer|batch_size|pad_token_id|model_seqlen|module_name_preceding_first_block",
                  "cache_block_outputs|model_name_or_path|model_file_base_name|meta|pack_impl|failsafe",
                  "dynamic.*.damp_percent|damp_auto_increment|static_groups|act_group_aware|mse",
                  "dynamic.*.gptaq|foem|hessian|fallback|failsafe|smooth|smoother",
                  // How other engines run the model.
                  "backend|use_exllama|disable_exllama|exllama_config|use_cuda_fp16|max_input_length|activation"},
             .refused = {{"rotation", needs_rotation},
                         {"adapter", "a low-rank correction must be added to the products"},
                         {"dynamic.*.adapter", "a low-rank correction must be added to the products"},
                         {"dynamic.*.format", unknown_layout, "gemm"}}}};

const KnownWriter awq_writer{
    .name = "AWQ",
    .methods = "awq",
    .describe = describe_awq,
    .keys = {.used = {"version|format|backend|zero_point"}, .harmless = {"do_fuse|fuse_max_seq_len|modules_to_fuse"}}};

const KnownWriter gptqmodel_writer{
    .name = "GPTQModel", .has_signed = has_gptqmodel_signed, .describe = describe_gptqmodel};

}  // namespace nybble::impl::formats
