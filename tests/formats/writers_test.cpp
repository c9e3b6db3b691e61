// Telling writers apart, and what becomes of their keys.
#include <fmt/format.h>

#include "formats/fixture.hpp"
#include "formats/writers/wildcards.hpp"

namespace nybble::test {
namespace {

class Writers : public FilesTest {
 protected:
  const TestLayer layer = random_layer();
  const TestTensors two_layers = gptq_tensors("a", layer) + awq_tensors("b", layer);
};

TEST_F(Writers, AreToldByTheirMethodOrTheirMarks) {
  for (const auto& [settings, writer] : std::vector<std::pair<std::string, std::string>>{
           {R"("bits": 4, "desc_act": false, "model_file_base_name": "model")", ""},
           {R"("w_bit": 4, "zero_point": true, "version": "GEMM")", ""},
           {R"("quant_method": "gptq", "use_exllama": true, "exllama_config": {"version": 1})", "GPTQ"},
           {R"("quant_method": "gptq", "meta": {"quantizer": ["optimum:2.0", "gptqmodel:7.7.0"], "mse": 2})",
            "GPTQModel"},
           {R"("quant_method": "AWQ", "backend": "autoawq", "fuse_max_seq_len": 512, "damp_percent": 0.1)", "AWQ"},
           {R"("quant_method": "awq", "zero_point": true, "pack_method": "reorder")", "Quark"},
           {R"("quant_method": "gptq", "autoround_version": "0.5.1", "iters": 200, "act_bits": 16)", "AutoRound"},
           {R"("quant_method": "compressed-tensors", "provider": "auto-round", "ignore": ["x"])", "AutoRound"},
           {R"("quant_method": "compressed-tensors", "config_groups": {"W4A16": ["Linear"]})", "compressed-tensors"},
           {R"("quant_method": "fp8", "fmt": "e4m3", "producer": {"name": "modelopt"})", "ModelOpt"},
           {R"("quant_method": "bitsandbytes", "_load_in_4bit": true, "llm_int8_threshold": 6.0)", "bitsandbytes"},
           {R"("quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"])", "gpt-oss"}}) {
    const Checkpoint checkpoint = configured(two_layers, settings);
    EXPECT_TRUE(is_by(checkpoint, writer)) << settings;
    EXPECT_TRUE(holds(checkpoint, "a", layer)) << settings;
  }
  EXPECT_TRUE(is_by(model(two_layers), ""));
  EXPECT_TRUE(is_by(gguf({}), "GGUF"));
}

TEST_F(Writers, AnUnknownOneHasNoLayerListedAsReadableOrDense) {
  const Checkpoint checkpoint =
      configured(two_layers + TestTensors{blank_tensor("c.codes", "I16", {2, 2}, 8), blank_halves("c.codebooks", 2, 2),
                                          blank_halves("d.weight", 2, 2), blank_halves("d.step", 2, 1),
                                          blank_halves("head.weight", 2, 2), float_tensor("head.bias", {2}, {1, 2})},
                 R"("quant_method": "newq", "planes": 3)");
  EXPECT_EQ(checkpoint.info().writer, "newq");
  EXPECT_NE(checkpoint.info().problem, "");
  EXPECT_TRUE(checkpoint.info().warnings.empty());
  for (const char* name : {"a", "b", "c", "d"}) {
    EXPECT_EQ(checkpoint.find(name).kind, EntryKind::unsupported);
    EXPECT_TRUE(refuses_layer(checkpoint, name, NYBBLE_UNSUPPORTED, {"quant_method is 'newq'"}));
  }
  EXPECT_EQ(tensor_values(checkpoint, "head.bias", 1, 2), (std::vector<float>{1, 2}));
}

TEST_F(Writers, ARefusalThatNoLayerCarriesIsAWarning) {
  EXPECT_TRUE(warns_once(configured({blank_halves("a.weight", 2, 2)}, R"("quant_method": "newq")"), {"'newq'"}));
}

TEST_F(Writers, UnknownKeysGiveOneWarningAndLeaveTheLayersReadable) {
  const std::string settings = R"({"quant_method": "gptq", "Tiling": {"rows": 2, "columns": 4}, "offset": 0,
                                   "dynamic": {"+:a": {"bits": 4, "spin": 1}, "+:b": {"spin": 2}, "-:c": {}}})";
  folder.write("quantize_config.json", settings);
  folder.write("config.json", R"({"quantization_config": )" + settings + "}");
  const Checkpoint checkpoint(folder.write("model.safetensors", safetensors_file(two_layers)));
  EXPECT_TRUE(warns_once(checkpoint, {"'Tiling'", "'offset'", "spin", "'dynamic.+:a.spin'"}));
  EXPECT_TRUE(holds(checkpoint, "a", layer));
  EXPECT_EQ(checkpoint.warning("a"), std::nullopt);
}

TEST_F(Writers, UnknownKeysAreFoundAtAnyDepthAndAmongAnothersKeys) {
  for (
      const char* settings :
      {R"("quant_method": "compressed-tensors", "config_groups": {"g": {"weights": {"spin": true}}})",
       R"("quant_method": "compressed-tensors", "transform_config": {"config_groups": {"g": {"apply": [{"spin": 1}]}}})",
       R"("quant_method": "auto-round", "extra_config": {"x.y": {"spin": 1}})",
       R"("quant_method": "quark", "layer_quant_config": {"*": {"weight": [{"spin": 1}]}})",
       R"("quant_method": "modelopt", "quantized_layers": {"x.y": {"spin": 1}})", R"("spin": "left")"}) {
    EXPECT_TRUE(warns_once(configured(two_layers, settings), {"spin'"})) << settings;
  }
  EXPECT_TRUE(warns_once(configured(two_layers, R"("quant_method": "gptq", "load_in_2bit": true)"), {"load_in_2bit"}));
  EXPECT_TRUE(warns_once(configured(two_layers, R"("quant_method": "gptq", "ignore": ["a"])"), {"'ignore'"}));
}

TEST_F(Writers, KeysThatAreNotSetSayNothing) {
  for (const char* value : {"null", "false", "\"\"", "[]", "{}", R"({"on": false})"}) {
    const std::string settings = fmt::format(R"("quant_method": "gptq", "spin": {0}, "rotation": {0})", value);
    EXPECT_TRUE(is_by(configured(two_layers, settings), "GPTQ")) << value;
  }
}

TEST_F(Writers, AnotherToolsConfigBesidePlainWeightsSaysNothing) {
  EXPECT_TRUE(is_by(model({blank_halves("a.weight", 2, 2)}, R"({"per_channel": true})", "quantize_config.json"), ""));
}

TEST_F(Writers, WhatNeedsMoreThanAProductIsRefusedByName) {
  for (const auto& [settings, key] : std::vector<std::pair<std::string, std::string>>{
           {R"("quant_method": "gptq", "rotation": "random")", "rotation is 'random'"},
           {R"("quant_method": "awq", "rotation": "hadamard")", "rotation"},
           {R"("rotation": "hadamard")", "rotation"},
           {R"("quant_method": "gptq", "adapter": {"name": "lora", "rank": 32})", "adapter"},
           {R"("quant_method": "auto-round", "rotation_config": {"block_size": 32})", "rotation_config"},
           {R"("quant_method": "auto-round", "spinquant_config": {"r4": true})", "spinquant_config"},
           {R"("quant_method": "auto-round", "extra_config": {"a": {"rotation_config": {"n": 1}}})",
            "a.rotation_config"},
           {R"("quant_method": "gptq", "provider": "auto-round", "rotation_config": {"n": 1})", "rotation_config"},
           {R"("quant_method": "auto-round", "packing_format": "auto_round:new")", "'auto_round:new'"},
           {R"("quant_method": "quark", "algo_config": [{"name": "rotation", "r4": true}])", "algo_config.r4"},
           {R"("quant_method": "quark", "algo_config": [{"name": "svdquant"}])", "'svdquant'"},
           {R"("quant_method": "awq", "pack_method": "spiral")", "'spiral'"},
           {R"("quant_method": "compressed-tensors", "format": "marlin-24")", "'marlin-24'"}}) {
    const Checkpoint checkpoint = configured(two_layers, settings);
    EXPECT_TRUE(refuses_layer(checkpoint, "a", NYBBLE_UNSUPPORTED, {key})) << settings;
    EXPECT_TRUE(refuses_layer(checkpoint, "b", NYBBLE_UNSUPPORTED, {key})) << settings;
    EXPECT_NE(checkpoint.info().problem.find(key), std::string::npos) << settings;
  }
}

TEST_F(Writers, RotationsThatAreInTheWeightsAreNoObstacle) {
  EXPECT_TRUE(is_by(configured(two_layers, R"("quant_method": "compressed-tensors", "transform_config":
      {"config_groups": {"R1": {"type": "hadamard", "apply": [{"location": "weight_input", "inverse": true}]}}})"),
                    "compressed-tensors"));
  EXPECT_TRUE(is_by(configured(two_layers, R"("quant_method": "quark",
      "algo_config": [{"name": "rotation", "r1": true, "r4": false, "online_r1_rotation": false}])"),
                    "Quark"));
}

TEST_F(Writers, HadamardKeysInAnyPartOfAGgufModelRefuseItsQuantizedTensors) {
  const auto part = [](uint16_t number, const std::string& key) {
    const auto setting = [](const std::string& name, uint16_t value) {
      return gguf_string(name) + bytes_of<uint32_t>(2) + bytes_of(value);
    };
    return GgufOptions{.settings = {setting("split.no", number), setting("split.count", 2), setting(key, 1)}};
  };
  folder.write("m-00001-of-00002.gguf",
               gguf_file({blank_tensor("wide.weight", "Q8_0", {1, 32}, 34)}, part(0, "prism.hadamard.version")));
  const Checkpoint checkpoint(
      folder.write("m-00002-of-00002.gguf", gguf_file({q4_0_tensor("a.weight", layer)}, part(1, "llama.other"))));
  for (const char* name : {"a", "wide"}) {
    EXPECT_TRUE(refuses_layer(checkpoint, name, NYBBLE_UNSUPPORTED, {"prism.hadamard", "rotated"}));
  }
  EXPECT_TRUE(fails([&] { tensor_values(checkpoint, "wide", 1, 32); }, NYBBLE_UNSUPPORTED, {"prism.hadamard"}));
}

TEST_F(Writers, AConfigInTheHeaderCounts) {
  EXPECT_TRUE(refuses_layer(file(two_layers, {{"quantization_config", R"({"method": "svdquant"})"}}), "a",
                            NYBBLE_UNSUPPORTED, {"'svdquant'"}));
  EXPECT_TRUE(refuses_layer(file(two_layers, {{"quant_method", "newq"}}), "a", NYBBLE_UNSUPPORTED, {"'newq'"}));
  EXPECT_TRUE(refuses_layer(file(two_layers, {{"quantization_config", "{"}}), "a", NYBBLE_BAD_FILE, {"not JSON"}));
}

TEST(Wildcards, StandForSimpleExpressionsOnly) {
  using impl::formats::wildcard_for_search;
  EXPECT_EQ(wildcard_for_search(R"(.*mlp\.up.*)"), "**mlp.up**");
  EXPECT_EQ(wildcard_for_search("^a.b$"), "a?b");
  for (const char* expression : {"q|k", R"(\d)", "a+", "[ab]", "a*", "a$b", ".*?"}) {
    EXPECT_EQ(wildcard_for_search(expression), std::nullopt) << expression;
  }
}

}  // namespace
}  // namespace nybble::test
