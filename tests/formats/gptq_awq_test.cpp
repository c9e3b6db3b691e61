#include <algorithm>

#include "formats/fixture.hpp"

namespace nybble::test {
namespace {

using Gptq = FilesTest;
using Awq = FilesTest;

// Either side of the transposes' blocks; short last groups; odd numbers of groups; one group.
const std::vector<LayerOptions> shapes{
    {.n = 8, .k = 16, .group_size = 16},
    {.n = 136, .k = 384, .group_size = 128, .scale_type = DType::bf16},
    {.n = 264, .k = 592, .group_size = 32, .scale_type = DType::f32},
    {.n = 24, .k = 2192, .group_size = 16},
    {.n = 40, .k = 200, .group_size = 200},
    {.n = 531, .k = 1100, .group_size = 64},
    {.n = 13, .k = 77, .group_size = 48},
};

TestTensors without_g_idx(TestTensors tensors) {
  tensors.pop_back();
  return tensors;
}

TestLayer with_zeros(const std::vector<int>& zeros) {
  TestLayer layer = random_layer({.n = 8, .k = 32, .zero_points = true});
  layer.zeros = zeros;
  return layer;
}

bool warns(const Checkpoint& checkpoint, std::string_view words) {
  return checkpoint.warning("a").value_or("").find(words) != std::string::npos;
}

TEST_F(Gptq, ReadsEveryVersionShapeAndOrder) {
  for (LayerOptions options : shapes) {
    for (const GptqWriter writer : {GptqWriter::v1_autogptq, GptqWriter::v1_gptqmodel, GptqWriter::v2}) {
      for (const int variant : {0, 1, 2, 3}) {
        options.zero_points = variant % 2 == 1;
        options.act_order = variant / 2 == 1;
        const TestLayer layer = random_layer(options);
        const std::string config = gptq_config(layer, writer);
        EXPECT_TRUE(holds(model(gptq_tensors("a", layer, writer), config), "a", layer)) << layer.k << config;
      }
    }
  }
}

TEST_F(Gptq, WordsAreAsPublished) {
  const TestTensors tensors{{"a.qweight", "I32", {1, 8}, bytes_of(std::vector<uint32_t>(8, 0xfedcba98))},
                            {"a.qzeros", "I32", {1, 1}, bytes_of<uint32_t>(0x77777767)},
                            float_tensor("a.scales", {1, 8}, std::vector<float>(8, 2))};
  std::vector<float> weights = weights_of(model(tensors, R"({"bits": 4})", "quantize_config.json").layer("a"));
  weights.resize(16);
  EXPECT_EQ(weights, (std::vector<float>{0, 2, 4, 6, 8, 10, 12, 14, 2, 4, 6, 8, 10, 12, 14, 16}));
}

TEST_F(Gptq, SymmetricLayersInOrderNeedNeitherZerosNorIndex) {
  const TestLayer layer = random_layer();
  const QuantizedMatrix matrix = model(gptq_tensors("a", layer), gptq_config(layer)).layer("a");
  EXPECT_EQ(matrix.arrays().zeros, nullptr);
  EXPECT_EQ(matrix.arrays().group_index, nullptr);
  EXPECT_EQ(matrix.arrays().group_size, 32);
}

TEST_F(Gptq, SettingsOfAModuleMayDifferFromTheModels) {
  const TestLayer layer = random_layer();
  const Checkpoint checkpoint =
      model(without_g_idx(gptq_tensors("a", layer, GptqWriter::v2)),
            R"({"sym": false, "desc_act": true, "dynamic": {"+:a": {"sym": true, "desc_act": false}}})",
            "quantize_config.json");
  EXPECT_TRUE(holds(checkpoint, "a", layer));
  EXPECT_TRUE(warns(checkpoint, "read as v2"));
}

TEST_F(Gptq, WarnsOfZeroPointsThatContradictSym) {
  const TestLayer layer = with_zeros({9, 9, 9, 9, 9, 9, 9, 8});
  const Checkpoint checkpoint = model(gptq_tensors("a", layer), R"({"sym": true})", "quantize_config.json");
  EXPECT_TRUE(holds(checkpoint, "a", layer));
  EXPECT_TRUE(warns(checkpoint, "not all the middle code"));
}

TEST_F(Gptq, ZeroPointsOf0And15) {
  for (const auto& zeros : {std::vector{0, 8, 8, 8, 8, 8, 8, 15}, {0, 0, 1, 1, 15, 0, 3, 0}}) {
    const TestLayer layer = with_zeros(zeros);
    for (const GptqWriter writer : {GptqWriter::v1_gptqmodel, GptqWriter::v2}) {
      EXPECT_TRUE(holds(model(gptq_tensors("a", layer, writer), gptq_config(layer, writer)), "a", layer));
    }
    EXPECT_TRUE(holds(model(awq_tensors("a", layer), awq_config(layer)), "a", layer));
  }
}

TEST_F(Gptq, WrappedZeroIsReadAsItsWriterReadsItWithAWarning) {
  const TestLayer layer = with_zeros({0, 8, 8, 8, 8, 8, 8, 8});
  const Checkpoint borrowed = model(gptq_tensors("a", layer), gptq_config(layer));
  EXPECT_TRUE(holds(borrowed, "a", layer));
  EXPECT_TRUE(warns(borrowed, "as GPTQModel wrote them"));

  // The word is 0xffffffff, and all that is left of the eights.
  const TestTensors overwritten = gptq_tensors("a", layer, GptqWriter::v1_autogptq);
  for (const char* config : {R"({"sym": false})", R"({"sym": false, "meta": {"quantizer": "gptqmodel:0.8.1"}})"}) {
    const Checkpoint checkpoint = model(overwritten, config, "quantize_config.json");
    EXPECT_TRUE(holds(checkpoint, "a", with_zeros(std::vector(8, 0))));
    EXPECT_TRUE(warns(checkpoint, "may be wrong"));
  }

  const TestLayer at_the_top = with_zeros({8, 8, 8, 8, 8, 8, 15, 0});
  const Checkpoint agreed =
      model(gptq_tensors("a", at_the_top, GptqWriter::v1_autogptq), gptq_config(at_the_top, GptqWriter::v1_autogptq));
  EXPECT_TRUE(holds(agreed, "a", at_the_top));
  EXPECT_EQ(agreed.warning("a"), std::nullopt);
}

TEST_F(Gptq, SymmetricWordsOutrankTheVersionLabel) {
  const TestLayer layer = random_layer();
  for (const GptqWriter writer : {GptqWriter::v1_gptqmodel, GptqWriter::v2}) {
    const TestTensors tensors = gptq_tensors("a", layer, writer);
    for (const std::string& config : {gptq_config(layer, writer), std::string()}) {
      EXPECT_TRUE(holds(model(tensors, config), "a", layer)) << config;
      EXPECT_EQ(model(tensors, config).warning("a"), std::nullopt) << config;
    }
    const bool is_v2 = writer == GptqWriter::v2;
    const Checkpoint mislabelled =
        model(tensors, gptq_config(layer, is_v2 ? GptqWriter::v1_gptqmodel : GptqWriter::v2));
    EXPECT_TRUE(holds(mislabelled, "a", layer));
    EXPECT_TRUE(warns(mislabelled, is_v2 ? "labelled GPTQ v1" : "labelled GPTQ v2"));
  }
  const TestLayer nines = with_zeros(std::vector(8, 9));
  EXPECT_TRUE(holds(model(gptq_tensors("a", nines), gptq_config(nines)), "a", nines));
}

TEST_F(Gptq, AsymmetricLayerNeedsAVersion) {
  const TestTensors tensors = gptq_tensors("a", random_layer({.zero_points = true}));
  for (const char* config :
       {"", R"({"hidden_size": 64})", R"({"quantization_config": {"quant_method": "auto-round"}})"}) {
    EXPECT_TRUE(refuses_layer(model(tensors, config), "a", NYBBLE_BAD_FILE, {"v1 and v2", "checkpoint_format"}));
  }
}

TEST_F(Gptq, GroupSizeComesFromShapesWhereTheySuffice) {
  for (const auto& [k, group_size] : {std::pair{256, 128}, {4304, 32}, {960, 48}, {200, 200}}) {
    const TestLayer layer = random_layer({.k = k, .group_size = group_size});
    const TestTensors tensors = without_g_idx(gptq_tensors("a", layer));
    EXPECT_TRUE(holds(model(tensors), "a", layer)) << k;
    EXPECT_TRUE(holds(model(tensors, R"({"group_size": 64})", "quantize_config.json"), "a", layer)) << k;
  }
  for (const int group_size : {96, 128}) {
    const TestLayer layer = random_layer({.k = 192, .group_size = group_size});
    const TestTensors tensors = gptq_tensors("a", layer);
    EXPECT_TRUE(refuses_layer(model(without_g_idx(tensors)), "a", NYBBLE_BAD_FILE, {"192 inputs", "group_size"}));
    EXPECT_TRUE(holds(model(without_g_idx(tensors), gptq_config(layer)), "a", layer));
    EXPECT_TRUE(holds(model(tensors), "a", layer));
  }
}

// Neither the version nor the group size of this layer can be told without the config.
TEST_F(Gptq, ConfigReadsAlikeHoweverItIsSaved) {
  const TestLayer layer = random_layer({.k = 192, .group_size = 96, .zero_points = true});
  const TestTensors tensors = without_g_idx(gptq_tensors("a", layer, GptqWriter::v2));
  const std::string plain = R"({"group_size": 96, "checkpoint_format": "gptq_v2"})";
  const std::vector<std::pair<std::string, std::string>> files{
      {"quantize_config.json", plain},
      {"quantize_config.json", "\xef\xbb\xbf{\r\n\"group_size\": 96,\r\n\"format\": \"gptq_v2\"\r\n}\r\n"},
      {"quantize_config.json", R"({"Group_Size": "96", "method": "GPTQ", "format": "GPTQ_V2", "sym": "False"})"},
      {"quant_config.json", R"({"w_bit": 4, "q_group_size": 96.0, "format": "gptq_v2", "sym": null, "new": [{}]})"},
      {"config.json", R"({"limit": [-Infinity, NaN], "note": "\"[NaN", "quantization_config": )" + plain + "}"},
      {"config.json", R"({"quantization_config": null, "text_config": {"quantization_config": )" + plain + "}}"}};
  for (const auto& [name, text] : files) EXPECT_TRUE(holds(model(tensors, text, name), "a", layer)) << text;

  folder.write("quantize_config.json", plain);
  folder.write("config.json", R"({"quantization_config": {"group_size": 128, "format": "gptq"}})");
  EXPECT_TRUE(holds(Checkpoint(folder.write("gptq_model-4bit.safetensors", safetensors_file(tensors))), "a", layer));
}

TEST_F(Gptq, BadConfigIsNamed) {
  const TestTensors tensors = gptq_tensors("a", random_layer());
  EXPECT_TRUE(fails([&] { model(tensors, "{\n\"bits\": 4,,"); }, NYBBLE_BAD_FILE, {"config.json", "line 2"}));
  EXPECT_TRUE(fails([&] { model(tensors, "\xff\xfe{"); }, NYBBLE_BAD_FILE, {"config.json", "UTF-8"}));
  EXPECT_TRUE(fails([&] { model(tensors, std::string(100000, '[')); }, NYBBLE_BAD_FILE, {"64 deep"}));
  EXPECT_TRUE(refuses_layer(model(tensors, R"({"group_size": "big"})", "quantize_config.json"), "a", NYBBLE_BAD_FILE,
                            {"group_size is 'big'"}));
}

TEST_F(Gptq, OtherWidthsAndLayoutsAreNamedAndSpareTheRest) {
  const TestLayer layer = random_layer();
  const Checkpoint checkpoint = model(
      gptq_tensors("a", layer) + gptq_tensors("fine", random_layer({.group_size = 8})) + gptq_tensors("scaled", layer) +
          TestTensors{blank_halves("scaled.pre_quant_scale", 1, 64), blank_words("narrow.qweight", 6, 32),
                      blank_words("narrow.qzeros", 2, 3), blank_halves("narrow.scales", 2, 32)},
      R"({"quantization_config": {"bits": 8, "group_size": 8}})");
  EXPECT_TRUE(refuses_layer(checkpoint, "narrow", NYBBLE_UNSUPPORTED, {"'narrow'", "3-bit GPTQ", "4-bit GPTQ"}));
  EXPECT_EQ(checkpoint.find("narrow").shape, (std::vector<int64_t>{32, 64}));
  EXPECT_TRUE(refuses_layer(checkpoint, "fine", NYBBLE_UNSUPPORTED, {"groups of 8", "multiple of 16"}));
  EXPECT_TRUE(refuses_layer(checkpoint, "scaled", NYBBLE_UNSUPPORTED, {"scaled.pre_quant_scale"}));
  EXPECT_TRUE(holds(checkpoint, "a", layer));
  for (const char* config : {R"({"checkpoint_format": "marlin"})", R"({"is_marlin_format": true})"}) {
    EXPECT_TRUE(refuses_layer(model(gptq_tensors("a", layer), config, "quantize_config.json"), "a", NYBBLE_UNSUPPORTED,
                              {"marlin"}));
  }
}

TEST_F(Gptq, FourBitLayersBesideFiveBitOnesAreVersion2) {
  const TestLayer layer = random_layer({.zero_points = true});
  const Checkpoint checkpoint = configured(
      gptq_tensors("a", layer, GptqWriter::v2) +
          TestTensors{blank_words("b.qweight", 10, 32), blank_words("b.qzeros", 2, 5), blank_halves("b.scales", 2, 32)},
      R"("quant_method": "gptq", "format": "gptq_p", "sym": false, "dynamic": {"+:b": {"bits": 5}})");
  EXPECT_TRUE(holds(checkpoint, "a", layer));
  EXPECT_TRUE(refuses_layer(checkpoint, "b", NYBBLE_UNSUPPORTED, {"5-bit GPTQ"}));
}

TEST_F(Gptq, GroupIndexTellsThePaddingOfTheLastGroup) {
  for (const auto& [k, padded] : {std::pair{104, 192}, {2024, 2112}}) {  // the second, into a block of the transpose
    const TestLayer layer = random_layer({.k = k, .group_size = 96});
    TestTensors tensors = gptq_tensors("a", layer);
    tensors[0].shape[0] = padded / 8;
    tensors[0].bytes.resize(padded / 2 * layer.n, '\x88');
    EXPECT_TRUE(holds(model(tensors, gptq_config(layer)), "a", layer)) << k;
  }
}

TEST_F(Gptq, RefusesTensorsThatContradictEachOther) {
  TestLayer layer = random_layer({.act_order = true});
  const std::string config = gptq_config(layer);
  const auto refuses = [&](const TestTensors& tensors, Words words) {
    return refuses_layer(model(tensors, config), "a", NYBBLE_BAD_FILE, words);
  };
  const TestTensors tensors = gptq_tensors("a", layer);
  EXPECT_TRUE(refuses(without_g_idx(tensors), {"g_idx", "desc_act"}));
  EXPECT_TRUE(refuses({tensors[0], tensors[2], tensors[3]}, {"qzeros tensor is missing"}));
  EXPECT_TRUE(refuses({tensors[1], tensors[2], tensors[3]}, {"qweight tensor is missing"}));
  EXPECT_TRUE(refuses({tensors[0], blank_words("a.qzeros", 1, 2), tensors[2]}, {"I32 [1, 2]", "I32 [2, 2]"}));
  EXPECT_TRUE(refuses({tensors[0], tensors[1], blank_words("a.scales", 2, 16), tensors[3]}, {"a.scales", "F16"}));
  EXPECT_TRUE(refuses(without_g_idx(tensors) + TestTensors{blank_tensor("a.g_idx", "I32", {8}, 32)}, {"I32 [64]"}));
  EXPECT_TRUE(refuses(tensors + TestTensors{float_tensor("a.bias", {1}, {1})}, {"a.bias", "[16]"}));
  for (const int32_t group : {-1, 2}) {
    layer.group_index[5] = group;
    EXPECT_TRUE(refuses(gptq_tensors("a", layer), {"input 5"}));
  }
  std::ranges::fill(layer.group_index, 0);
  EXPECT_TRUE(refuses(gptq_tensors("a", layer), {"all zeros"}));
}

TEST_F(Awq, ReadsEveryShape) {
  for (LayerOptions options : shapes) {
    options.zero_points = true;
    const TestLayer layer = random_layer(options);
    EXPECT_TRUE(holds(model(awq_tensors("a", layer), awq_config(layer)), "a", layer)) << layer.k;
  }
}

TEST_F(Awq, WordsAreAsPublished) {
  const TestTensors tensors{{"a.qweight", "I32", {2, 1}, bytes_of(std::vector<uint32_t>{0x75316420, 0})},
                            {"a.qzeros", "I32", {1, 1}, bytes_of<uint32_t>(0x00010000)},
                            float_tensor("a.scales", {1, 8}, std::vector<float>(8, 1))};
  EXPECT_EQ(weights_of(model(tensors).layer("a")),
            (std::vector<float>{0, 0, 0, -1, 2, 0, 3, 0, 4, 0, 5, 0, 6, 0, 7, 0}));
}

TEST_F(Awq, TensorsSufficeWhateverTheConfig) {
  const TestLayer layer = random_layer({.k = 192, .group_size = 96, .zero_points = true});
  const std::string old = R"({"w_bit": 4, "q_group_size": 96, "version": "GEMM"})";
  EXPECT_TRUE(holds(model(awq_tensors("a", layer)), "a", layer));
  EXPECT_TRUE(holds(model(awq_tensors("a", layer), old, "quant_config.json"), "a", layer));
  EXPECT_TRUE(holds(model(awq_tensors("a", layer), gptq_config(layer)), "a", layer));
}

TEST_F(Awq, OtherLayoutsAreNamed) {
  const Checkpoint checkpoint =
      model({blank_words("v.qweight", 16, 32), blank_words("v.qzeros", 16, 1), blank_halves("v.scales", 16, 8),
             blank_tensor("f.qweight", "I16", {32, 128}, 8192), blank_halves("f.qzeros", 8, 128),
             blank_halves("f.scales", 8, 128), blank_words("w.qweight", 32, 4), blank_words("w.qzeros", 1, 4),
             blank_halves("w.scales", 1, 16)});
  EXPECT_TRUE(refuses_layer(checkpoint, "v", NYBBLE_UNSUPPORTED, {"'v'", "the gemv layout", "AWQ (gemm)"}));
  EXPECT_TRUE(refuses_layer(checkpoint, "f", NYBBLE_UNSUPPORTED, {"gemv_fast"}));
  EXPECT_TRUE(refuses_layer(checkpoint, "w", NYBBLE_UNSUPPORTED, {"8-bit AWQ"}));

  const std::string marlin = R"({"quantization_config": {"quant_method": "awq", "version": "Marlin"}})";
  EXPECT_TRUE(refuses_layer(model(awq_tensors("a", random_layer()), marlin), "a", NYBBLE_UNSUPPORTED, {"marlin"}));
}

}  // namespace
}  // namespace nybble::test
