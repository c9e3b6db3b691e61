// Writers whose tensors tell all that there is to know of a layer.
#include "formats/writers/known_writers.hpp"

namespace nybble::impl::formats {
namespace {

bool has_bitsandbytes_signed(const Model& model) { return model.config.has("load_in_4bit|load_in_8bit"); }

bool is_gguf_model(const Model& model) { return model.is_gguf; }

// GGUF's keys describe the whole model, and differ with each architecture. So they have no table.
void describe_gguf(Model& model, Writer& /*writer*/) {
  constexpr std::string_view prefix = "prism.hadamard.";
  const auto first = model.metadata.lower_bound({std::string(prefix), ""});
  if (first == model.metadata.end() || !first->first.starts_with(prefix)) return;
  fail(NYBBLE_UNSUPPORTED, "the file has keys under {}*: {}", prefix, needs_rotation);
}

void describe_fp8(Model& model, Writer& writer) {
  for (const int64_t size : model.config.integers("weight_block_size")) writer.group_sizes.of_blocks.insert(size);
}

}  // namespace

const KnownWriter bitsandbytes_writer{
    .name = "bitsandbytes",
    .methods = "bitsandbytes",
    .has_signed = has_bitsandbytes_signed,
    .keys = {
        .harmless = {
            "load_in_4bit|_load_in_4bit|load_in_8bit|_load_in_8bit",
            "bnb_4bit_quant_type|bnb_4bit_use_double_quant|bnb_4bit_compute_dtype|bnb_4bit_quant_storage",
            "llm_int8_threshold|llm_int8_skip_modules|llm_int8_enable_fp32_cpu_offload|llm_int8_has_fp16_weight"}}};

const KnownWriter gpt_oss_writer{
    .name = "gpt-oss", .methods = "mxfp4", .keys = {.harmless = {"modules_to_not_convert|dequantize"}}};

// Others may have added 4-bit layers, and kept its name.
const KnownWriter fp8_writer{
    .name = "FP8",
    .methods = "fp8",
    .describe = describe_fp8,
    .keys = {.used = {"weight_block_size"},
             .harmless = {"fmt|scale_fmt|expert_dtype|modules_to_convert|modules_to_not_convert|ignored_layers",
                          "dequantize|activation_scheme|kv_cache_scheme"}}};

const KnownWriter gguf_writer{.name = "GGUF", .has_signed = is_gguf_model, .describe = describe_gguf};

}  // namespace nybble::impl::formats
