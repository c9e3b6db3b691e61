// compressed-tensors, as llm-compressor and `nybble quantize` write it. Its groups match modules by class too, which no
// file tells, so each layer is read from its tensors, and the groups only say what a layer may be.
#include "formats/writers/known_writers.hpp"

namespace nybble::impl::formats {
namespace {

void describe_compressed_tensors(Model& model, Writer& writer) {
  const Config& config = model.config;
  for (const int64_t size : config.integers("config_groups.*.weights.group_size")) {
    writer.group_sizes.of_modules.insert(size);
  }
  for (const int64_t size : config.integers("config_groups.*.weights.block_structure")) {
    writer.group_sizes.of_blocks.insert(size);
  }
  for (const int64_t bits : config.integers("config_groups.*.weights.num_bits")) writer.code_bits.insert(bits);
  writer.always_has_zeros = config.flags("config_groups.*.weights.symmetric") == std::set{false};
}

// ModelOpt imitates its groups.
bool has_compressed_tensors_signed(const Model& model) {
  return method_of(model.config).empty() && model.config.has("config_groups") && !model.config.has("producer");
}

constexpr std::string_view known_formats =
    "pack-quantized|nvfp4-pack-quantized|mxfp4-pack-quantized|mixed-precision|dense|int-quantized|float-quantized|"
    "naive-quantized|mxfp6-pack-quantized|mxfp8-quantized|nvfp4-e5m3-pack-quantized|lut-b|sparse-bitmask|"
    "sparse-24-bitmask";

}  // namespace

const KnownWriter compressed_tensors_writer{
    .name = "compressed-tensors",
    // `save_pretrained` writes "nybble" where transformers must not try to read these tensors itself.
    .methods = "compressed-tensors|compressed_tensors|sparseml|nybble",
    .has_signed = has_compressed_tensors_signed,
    .describe = describe_compressed_tensors,
    .keys = {.used = {"config_groups.*.weights.num_bits|group_size|block_structure|symmetric"},
             .harmless =
                 {// The tensors tell these.
                  "ignore|quantization_status|global_compression_ratio|version", "config_groups.*.targets",
                  "config_groups.*.weights.type|strategy|actorder|scale_dtype|zp_dtype|is_mx|sub_block_structure",
                  "sparsity_config.format|targets|ignore|global_sparsity|sparsity_structure|registry_requires_subclass",
                  "moe_sparsity_config.num_experts",
                  // How the codes were chosen, and how transformers loads them.
                  "config_groups.*.weights.observer|observer_kwargs|dynamic",
                  "run_compressed|dequantize|use_optimized_inference",
                  // For engines that also quantize activations or the KV cache.
                  "config_groups.*.input_activations|output_activations", "kv_cache_scheme",
                  // Only where a transform applies decides whether it is already in the weights.
                  "transform_config.config_groups.*.type|randomize|requires_grad|head_dim|precision",
                  "transform_config.config_groups.*.apply.targets|inverse|ignore"},
             .refused = {{"format", unknown_layout, known_formats},
                         {"config_groups.*.format", unknown_layout, known_formats},
                         // Rotations of the queries and the keys cancel each other.
                         {"transform_config.config_groups.*.apply.location", needs_rotation,
                          "weight_input|weight_output|q_attn|k_cache"},
                         {"moe_sparsity_config.method", "some of its experts are not products", "prune"}}}};

}  // namespace nybble::impl::formats
