// NVIDIA's ModelOpt. hf_quant_config.json and config.json say the same in two forms, and the tensors tell all of it.
#include "formats/writers/known_writers.hpp"

namespace nybble::impl::formats {
namespace {

bool has_modelopt_signed(const Model& model) {
  return model.config.text("producer.name") == "modelopt" || model.config.has("quant_algo");
}

// It copies its config into the header only in the export for single files, whose options it does not record.
void describe_modelopt(Model& model, Writer& writer) {
  writer.group_sizes.of_blocks.insert(128);  // the one size of its FP8 blocks
  for (const std::string_view text : model.metadata_under("quantization_config")) {
    if (text.find("quant_algo") != std::string::npos) writer.may_tile_scales = true;
  }
}

}  // namespace

const KnownWriter modelopt_writer{
    .name = "ModelOpt",
    .methods = "modelopt|modelopt_fp4|modelopt_mixed|modelopt_mxfp8",
    .has_signed = has_modelopt_signed,
    .describe = describe_modelopt,
    .keys = {.used = {"producer|quant_algo"},
             .harmless = {
                 // The tensors tell these.
                 "moe_quant_algo|exclude_modules|ignore|group_size|has_zero_point|pre_quant_scale|lora_rank",
                 "packing|effective_bits|block_payload_bytes",
                 "quantized_layers|config_groups.*.quant_algo|group_size|has_zero_point|pre_quant_scale|lora_rank",
                 "quantized_layers|config_groups.*.packing|effective_bits|block_payload_bytes|targets",
                 "config_groups.*.weights.num_bits|type|dynamic|group_size|strategy|block_structure|symmetric",
                 // For engines that also quantize activations or the KV cache.
                 "config_groups.*.input_activations", "kv_cache_quant_algo|kv_cache_scheme|kv_cache_quantized_layers",
                 "kv_cache_schema_version|kv_cache_deployment_supported"}}};

}  // namespace nybble::impl::formats
