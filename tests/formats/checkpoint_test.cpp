#include <random>

#include "formats/fixture.hpp"

namespace nybble::test {
namespace {

using Entries = FilesTest;
using Damage = FilesTest;

TEST_F(Entries, DescribeLayersAndDenseTensorsInNaturalOrder) {
  const TestLayer layer = random_layer({.n = 8, .k = 64});
  const std::vector<float> bias{1, -2, 3, 0.5, 5, 6, 7, 8};
  const Checkpoint checkpoint = model(
      awq_tensors("layers.10.up", layer) + gptq_tensors("layers.2.up", layer) +
      TestTensors{float_tensor("layers.2.up.bias", {8}, bias, DType::bf16), float_tensor("norm.weight", {8}, bias),
                  float_tensor("scalar", {}, {1}), blank_tensor("positions", "I64", {1, 0}, 0)});

  std::vector<std::string> listed;
  for (const Entry& entry : checkpoint.entries()) listed.push_back(entry.name + " " + entry.format);
  EXPECT_EQ(listed, (std::vector<std::string>{"layers.2.up GPTQ", "layers.10.up AWQ", "norm.weight F32",
                                              "positions I64", "scalar F32"}));

  const Entry entry = checkpoint.find("layers.2.up.weight");
  EXPECT_EQ(entry.kind, EntryKind::layer);
  EXPECT_EQ(entry.shape, (std::vector<int64_t>{8, 64}));
  EXPECT_EQ(entry.group_size, 32);
  EXPECT_EQ(entry.bytes, 256U + 8 + 32 + 256);
  EXPECT_EQ(checkpoint.bias("layers.2.up"), bias);
  EXPECT_EQ(checkpoint.bias("layers.10.up"), std::nullopt);
  EXPECT_EQ(checkpoint.find("norm").kind, EntryKind::dense);
  EXPECT_TRUE(refuses_layer(checkpoint, "norm", NYBBLE_UNSUPPORTED, {"norm.weight", "dense F32"}));
}

TEST_F(Entries, AFolderWithoutAModelSaysWhatItHasInstead) {
  for (const auto& [file, hint] : {std::pair{"a/snapshots/1/config.json", "snapshots"},
                                   {"b/1.incomplete", "download"},
                                   {"c/pytorch_model.bin", "convert"}}) {
    folder.write(file, "");
    EXPECT_TRUE(refuses_file(folder.path() / std::string(1, file[0]), NYBBLE_NOT_FOUND, {hint}));
  }
}

TEST_F(Entries, GgufLayerHasItsBias) {
  const Checkpoint checkpoint =
      gguf({q4_0_tensor("q.weight", random_layer({.n = 2})), float_tensor("q.bias", {2}, {1.5, -3})});
  EXPECT_EQ(checkpoint.entries().size(), 1U);
  EXPECT_EQ(checkpoint.bias("q"), (std::vector<float>{1.5, -3}));
}

TEST_F(Entries, UnknownNameGetsTheNearest) {
  const TestLayer layer = random_layer();
  const Checkpoint checkpoint = model(awq_tensors("model.0.down_proj", layer) + awq_tensors("model.0.up_proj", layer) +
                                      awq_tensors("model.1.up_proj", layer));
  for (const char* typed : {"model.1.up_prj", "1.up", "model.1.up_proj.qweight"}) {
    EXPECT_TRUE(refuses_layer(checkpoint, typed, NYBBLE_NOT_FOUND, {typed, "nearest name is 'model.1.up_proj'"}));
  }
  EXPECT_TRUE(refuses_layer(gguf({}), "a", NYBBLE_NOT_FOUND, {"none that nybble reads"}));
}

TEST_F(Entries, OtherQuantizedLayersAreNotTakenForDense) {
  const Checkpoint checkpoint =
      model({blank_tensor("bnb.weight", "I8", {2, 2}, 4), float_tensor("bnb.SCB", {2}, {1, 1}),
             blank_halves("hqq.W_q", 2, 2), blank_words("exl2.q_invperm", 1, 2), blank_words("exl3.trellis", 2, 2),
             blank_words("marlin.B", 2, 2), blank_tensor("fp8.weight", "F8_E4M3", {2, 2}, 4)});
  EXPECT_EQ(checkpoint.entries().size(), 6U);
  for (const auto& [name, format] : {std::pair{"bnb", "bitsandbytes 8-bit"},
                                     {"hqq", "HQQ"},
                                     {"exl2", "EXL2"},
                                     {"exl3", "EXL3"},
                                     {"marlin", "Marlin"},
                                     {"fp8", "F8_E4M3"}}) {
    EXPECT_EQ(checkpoint.find(name).kind, EntryKind::unsupported);
    EXPECT_TRUE(refuses_layer(checkpoint, name, NYBBLE_UNSUPPORTED, {name, format, "nybble multiplies"}));
  }
}

TEST_F(Entries, QuantizedStacksUnderOtherNamesAreNotTakenForDense) {
  const Checkpoint checkpoint =
      model({blank_tensor("experts.down_proj", "U8", {2, 8, 4}, 64),
             blank_tensor("experts.down_proj_weight_scale", "F8_E4M3", {2, 1, 4}, 8),
             blank_tensor("attention.mask", "U8", {2, 2}, 4), float_tensor("attention.logit_scale", {}, {1})});
  EXPECT_TRUE(refuses_layer(checkpoint, "experts", NYBBLE_UNSUPPORTED, {"quantized as U8"}));
  EXPECT_EQ(checkpoint.find("attention.mask").kind, EntryKind::dense);
}

TEST_F(Entries, ATensorThatMustBeAppliedIsNamedAndCanBeRead) {
  const TestLayer layer = random_layer();
  const TestTensors strays{float_tensor("0.act.scales", {2}, {1, 2}), float_tensor("1.gelu_impl.scales", {2}, {3, 4})};
  for (const std::string& config : {awq_config(layer), std::string()}) {
    const Checkpoint checkpoint = model(awq_tensors("0.up", layer) + strays, config);
    EXPECT_TRUE(holds(checkpoint, "0.up", layer));
    EXPECT_TRUE(warns_once(checkpoint, {"'0.act.scales'", "divided", "1 more"}));
    EXPECT_EQ(checkpoint.find("1.gelu_impl.scales").kind, EntryKind::unsupported);
    EXPECT_EQ(tensor_values(checkpoint, "1.gelu_impl.scales", 1, 2), (std::vector<float>{3, 4}));
  }
  const Checkpoint smoothed = model({blank_halves("a.weight", 2, 2), float_tensor("a.pre_quant_scale", {2}, {1, 2})});
  EXPECT_TRUE(refuses_layer(smoothed, "a.pre_quant_scale", NYBBLE_UNSUPPORTED, {"must be multiplied"}));

  // A model that is not quantized may call a parameter anything.
  EXPECT_TRUE(is_by(model(strays), ""));
  EXPECT_EQ(model(strays).find("0.act.scales").kind, EntryKind::dense);
}

TEST_F(Entries, AModuleWithinALayerMayChangeItsProduct) {
  const TestLayer layer = random_layer();
  const Checkpoint checkpoint =
      model(awq_tensors("a", layer) + awq_tensors("b", layer) +
            TestTensors{blank_halves("a.lora_A.weight", 2, 64), float_tensor("b.output_quantizer._amax", {}, {1})});
  EXPECT_TRUE(refuses_layer(checkpoint, "a", NYBBLE_UNSUPPORTED, {"a.lora_A.weight"}));
  EXPECT_TRUE(holds(checkpoint, "b", layer));
}

TEST_F(Entries, AQuantizedRouterKeepsItsOwnTensorsApart) {
  const TestLayer layer = random_layer();
  for (const char* name : {"gate.e_score_correction_bias", "gate.statistics.e_score_correction_bias", "gate.tid2eid"}) {
    const Checkpoint checkpoint = model(awq_tensors("gate", layer) + TestTensors{float_tensor(name, {2}, {3, 4})});
    EXPECT_TRUE(holds(checkpoint, "gate", layer));
    EXPECT_EQ(checkpoint.find(name).kind, EntryKind::dense);
    EXPECT_EQ(tensor_values(checkpoint, name, 1, 2), (std::vector<float>{3, 4}));
  }
}

TEST_F(Entries, DenseTensorsAreReadAsNumbers) {
  const std::vector<float> values{1, -2, 3, 0.5, 5, 6};
  const Checkpoint checkpoint =
      model(awq_tensors("up", random_layer()) + TestTensors{float_tensor("cube.weight", {3, 1, 2}, values, DType::bf16),
                                                            float_tensor("scalar", {}, {7}),
                                                            blank_tensor("positions", "I64", {2}, 16)});
  EXPECT_EQ(tensor_values(checkpoint, "cube", 3, 2), values);
  EXPECT_EQ(tensor_values(checkpoint, "scalar", 1, 1), std::vector<float>{7});
  EXPECT_EQ(std::string(static_cast<const char*>(checkpoint.find("scalar").data), 4), bytes_of(7.0F));
  EXPECT_TRUE(fails([&] { tensor_values(checkpoint, "cube", 2, 3); }, NYBBLE_INVALID_ARGUMENT, {"view"}));
  EXPECT_TRUE(fails([&] { tensor_values(checkpoint, "positions", 1, 2); }, NYBBLE_UNSUPPORTED, {"I64"}));
  EXPECT_TRUE(fails([&] { tensor_values(checkpoint, "up", 16, 64); }, NYBBLE_INVALID_ARGUMENT, {"quantized layer"}));
}

TEST_F(Entries, MatrixOutlivesItsCheckpointOnAnyThreads) {
  const TestLayer layer = random_layer({.n = 392, .k = 2176, .zero_points = true});
  for (const int64_t count : {1, 3}) {
    const QuantizedMatrix matrix = model(awq_tensors("a", layer)).layer("a", {.count = count});
    EXPECT_TRUE(weights_of(matrix) == layer.weights());
  }
}

TEST_F(Entries, CApiRefusesBadArguments) {
  const Checkpoint checkpoint = gguf({q4_0_tensor("a.weight", random_layer({.n = 2})),
                                      float_tensor("a.bias", {2}, {1, 2}), q4_0_tensor("b.weight", random_layer())});
  nybble_checkpoint* opened = nullptr;
  nybble_entry entry = NYBBLE_ENTRY_INIT;
  float value = 7;
  const nybble_view one = detail::to_c(View{&value, DType::f32, 1, 1});
  EXPECT_EQ(nybble_checkpoint_open(nullptr, &opened), NYBBLE_INVALID_ARGUMENT);
  EXPECT_EQ(nybble_checkpoint_entry(checkpoint.handle(), 2, &entry), NYBBLE_INVALID_ARGUMENT);
  EXPECT_EQ(nybble_checkpoint_find(checkpoint.handle(), nullptr, &entry), NYBBLE_INVALID_ARGUMENT);
  EXPECT_EQ(nybble_checkpoint_bias(checkpoint.handle(), "a", &one), NYBBLE_INVALID_ARGUMENT);
  EXPECT_EQ(nybble_checkpoint_bias(checkpoint.handle(), "b", &one), NYBBLE_NOT_FOUND);
  EXPECT_EQ(value, 7);
  nybble_checkpoint_info unsized{};
  EXPECT_EQ(nybble_checkpoint_describe(checkpoint.handle(), &unsized), NYBBLE_INVALID_ARGUMENT);
  EXPECT_EQ(nybble_checkpoint_describe(checkpoint.handle(), nullptr), NYBBLE_INVALID_ARGUMENT);
}

// Under ASan this also shows any arithmetic that overflows.
TEST_F(Damage, AnywhereInAFileGivesARefusalOrAMatrixOfTheListedShape) {
  const TestLayer layer = random_layer({.n = 8, .k = 32, .group_size = 16});
  const std::vector<std::string> files{gguf_file({q4_0_tensor("a.weight", random_layer({.n = 2}))}),
                                       safetensors_file(gptq_tensors("a", layer) + awq_tensors("b", layer))};
  std::mt19937 random(1);
  for (const std::string& whole : files) {
    for (size_t trial = 0; trial < 3 * whole.size(); ++trial) {
      std::string bytes = whole;
      const size_t position = trial / 3;
      if (trial % 3 == 0) bytes.resize(position);
      if (trial % 3 == 1) bytes[position] = static_cast<char>(random());
      if (trial % 3 == 2) bytes[position] = static_cast<char>('0' + random() % 10);
      try {
        const Checkpoint checkpoint(folder.write("damaged", bytes));
        for (const Entry& entry : checkpoint.entries()) {
          if (entry.kind != EntryKind::layer) continue;
          const QuantizedMatrix matrix = checkpoint.expert(entry.name, entry.experts() - 1);
          ASSERT_EQ(std::pair(entry.n(), entry.k()), std::pair(matrix.n(), matrix.k())) << trial;
        }
      } catch (const Error& error) {
        ASSERT_TRUE(error.status() == NYBBLE_BAD_FILE || error.status() == NYBBLE_UNSUPPORTED) << error.what();
      }
      std::filesystem::remove(folder.path() / "damaged");
    }
  }
}

}  // namespace
}  // namespace nybble::test
