// The input is the config of a model whose layers all depend on it, and the shard index of another.
#include "fuzz/fuzz.hpp"

namespace nybble::fuzz {

using namespace test;

namespace {

TestLayer ambiguous_layer() { return random_layer({.n = 8, .k = 48, .zero_points = true}); }

std::string model_file() {
  TestTensors gptq = gptq_tensors("gptq", ambiguous_layer());
  gptq.pop_back();
  TestTensors banded = compressed_tensors("banded", random_layer({.n = 3, .k = 48}));
  banded[1] = float_tensor("banded.weight_scale", {2, 2}, {1, 2, 3, 4});
  const TestTensors mlx{{"mlx.weight", "U32", {1, 4}, std::string(16, 'x')},
                        float_tensor("mlx.scales", {1, 1}, {1}),
                        float_tensor("mlx.biases", {1, 1}, {1})};
  const TestTensors fp4{{"packed.weight_packed", "U8", {1, 16}, std::string(16, 'x')},
                        {"packed.weight_scale", "U8", {1, 1}, "x"},
                        {"fp4.weight", "U8", {1, 16}, std::string(16, 'x')},
                        {"fp4.weight_scale", "U8", {1, 1}, "x"}};
  const TestTensors quark = quark_tensors("quark", random_layer({.n = 8}), {.own_names = true});
  return safetensors_file(gptq + awq_tensors("awq", ambiguous_layer()) + banded + mlx + fp4 + quark);
}

}  // namespace

std::vector<std::string> seeds() {
  return {
      gptq_config(ambiguous_layer()),
      awq_config(ambiguous_layer()),
      R"({"quantization": {"bits": 8, "mlx": {"bits": 4}}, "a": [NaN, -Infinity, "\u00e9"]})",
      R"({"compression_config": {"config_groups": {"g": {"weights": {"block_structure": [2, 32], "symmetric": true}}}}})",
      R"({"text_config": {"quantization_config": {"quant_method": "compressed-tensors",
              "transform_config": {"config_groups": {"u": {"apply": [{"location": "input"}]}}}}}})",
      R"({"quantization_config": {"quant_method": "auto-round", "packing_format": "auto_round", "data_type": "mx_fp",
              "extra_config": {"^pa.*\\.$": {"data_type": "mx_int"}, "gptq": {"data_type": "int", "sym": false}}}})",
      R"({"quantization_config": {"quant_method": "quark", "export": {"pack_method": "order"},
              "global_quant_config": {"weight": [{"dtype": "fp4", "scale_format": "e8m0"}]},
              "layer_quant_config": {"q[a-z]*": {"weight": {"dtype": "int4", "ch_axis": 1}}}}})",
      R"({"quantization_config": {"quant_method": "awq", "zero_point": false, "pack_method": "reorder", "x": 1}})",
      R"({"quantization_config": {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "MXFP4"}}})",
      R"({"weight_map": {"mlx.weight": "a.safetensors", "mlx.scales": "./b"}})"};
}

void feed(std::string_view input, const TemporaryFolder& folder) {
  static const auto configured = folder.write("configured/model.safetensors", model_file()).parent_path();
  static const auto sharded = folder.write("sharded/a.safetensors", model_file()).parent_path();
  folder.write(configured / "config.json", input);
  folder.write(sharded / "model.safetensors.index.json", input);
  read_everything(configured);
  read_everything(sharded);
}

}  // namespace nybble::fuzz
