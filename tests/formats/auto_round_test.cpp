#include <fmt/format.h>

#include "formats/fixture.hpp"

namespace nybble::test {
namespace {

class AutoRound : public FilesTest {
 protected:
  Checkpoint by_auto_round(const TestTensors& tensors, const std::string& settings) {
    return configured(tensors, R"("quant_method": "auto-round", )" + settings);
  }

  // Each code from 0 to 15 twice, times 4.
  static TestTensors every_code(const std::string& stem) {
    const std::string codes = "\x10\x32\x54\x76\x98\xba\xdc\xfe";
    return {{stem + ".weight_packed", "U8", {1, 16}, codes + codes}, {stem + ".weight_scale", "U8", {1, 1}, "\x81"}};
  }

  static std::vector<float> first_weights(const Checkpoint& checkpoint, const std::string& name) {
    std::vector<float> weights = weights_of(checkpoint.layer(name));
    weights.resize(16);
    return weights;
  }

  const std::vector<float> integers{0, 1, 2, 3, 4, 5, 6, 7, 0, -1, -2, -3, -4, -5, -6, -7};
  const std::vector<float> floats{0, 2, 4, 6, 8, 12, 16, 24, 0, -2, -4, -6, -8, -12, -16, -24};
};

TEST_F(AutoRound, PackingTellsTheVersionOfItsZeroPoints) {
  const TestLayer layer = random_layer({.zero_points = true});
  for (const auto& [packing, version] :
       {std::pair{R"("packing_format": "auto_round")", GptqWriter::v2},
        {R"("packing_format": "auto_round:gptqmodel")", GptqWriter::v2},
        {R"("packing_format": "auto_round:auto_gptq")", GptqWriter::v1_autogptq},
        {R"("packing_format": "auto_round:gptq", "backend": "auto")", GptqWriter::v1_autogptq},
        {R"("backend": "auto_round:exllamav2")", GptqWriter::v2},
        {R"("backend": "auto_round:gptq:exllamav2")", GptqWriter::v1_autogptq}}) {
    const Checkpoint checkpoint =
        by_auto_round(gptq_tensors("a", layer, version), R"("sym": false, )" + std::string(packing));
    EXPECT_TRUE(is_by(checkpoint, "AutoRound")) << packing;
    EXPECT_TRUE(holds(checkpoint, "a", layer)) << packing;
  }
  EXPECT_TRUE(holds(by_auto_round(awq_tensors("a", layer), R"("packing_format": "auto_round:auto_awq")"), "a", layer));
}

TEST_F(AutoRound, ALayerMayHaveItsOwnSymmetryAndGroups) {
  const TestLayer layer = random_layer({.k = 192, .group_size = 96, .zero_points = true});
  TestTensors tensors = gptq_tensors("a", layer, GptqWriter::v1_autogptq);
  tensors.pop_back();
  const Checkpoint checkpoint = by_auto_round(tensors, R"("packing_format": "auto_round:auto_gptq", "sym": true,
      "group_size": 32, "extra_config": {"a": {"sym": false, "group_size": 96}, "b": {"bits": 8}})");
  EXPECT_TRUE(holds(checkpoint, "a", layer));
  EXPECT_EQ(checkpoint.warning("a"), std::nullopt);
}

TEST_F(AutoRound, DataTypeTellsTheLevels) {
  const TestTensors tensors = every_code("a");
  EXPECT_EQ(first_weights(by_auto_round(tensors, R"("data_type": "mx_int")"), "a"), integers);
  EXPECT_EQ(first_weights(by_auto_round(tensors, R"("data_type": "mx_fp_rceil")"), "a"), floats);
  EXPECT_TRUE(refuses_layer(by_auto_round(tensors, R"("data_type": "nvfp4_v2")"), "a", NYBBLE_UNSUPPORTED, {"E5M3"}));
  EXPECT_TRUE(
      refuses_layer(by_auto_round(tensors, R"("data_type": "mx_uint")"), "a", NYBBLE_UNSUPPORTED, {"'mx_uint'"}));
  EXPECT_TRUE(refuses_layer(by_auto_round(tensors, R"("data_type": "int")"), "a", NYBBLE_UNSUPPORTED, {"data type"}));
  EXPECT_TRUE(refuses_layer(by_auto_round(gptq_tensors("a", random_layer()), R"("data_type": "nf4")"), "a",
                            NYBBLE_UNSUPPORTED, {"'nf4'"}));
}

TEST_F(AutoRound, ALayerMayHaveItsOwnDataTypeByNameOrByPattern) {
  const TestTensors tensors = every_code("0.attn.q") + every_code("0.mlp.up") + every_code("0.mlp.down");
  for (const std::string pattern : {R"(.*mlp\\..*)", "0.mlp"}) {
    const Checkpoint checkpoint = by_auto_round(
        tensors,
        R"("data_type": "mx_fp", "extra_config": {")" + pattern +
            R"(": {"data_type": "mx_int"}, "0.mlp.down": {"act_bits": 8}, "(a|b)+": {"bits": 16, "data_type": "float"}})");
    EXPECT_TRUE(is_by(checkpoint, "AutoRound"));
    EXPECT_EQ(first_weights(checkpoint, "0.attn.q"), floats);
    EXPECT_EQ(first_weights(checkpoint, "0.mlp.up"), integers);
    EXPECT_EQ(first_weights(checkpoint, "0.mlp.down"), floats);
  }
}

TEST_F(AutoRound, ADataTypeThatPatternsLeaveOpenIsRefused) {
  const Checkpoint checkpoint = by_auto_round(every_code("q") + every_code("k"), R"("data_type": "mx_fp",
      "extra_config": {"q|k": {"data_type": "mx_int"}, "q": {"data_type": "mx_int"}})");
  EXPECT_EQ(first_weights(checkpoint, "q"), integers);
  EXPECT_TRUE(refuses_layer(checkpoint, "k", NYBBLE_UNSUPPORTED, {"patterns"}));

  std::string many = R"("data_type": "mx_fp", "extra_config": {"x": {})";
  for (int i = 0; i <= 1024; ++i) many += fmt::format(R"(, "{}.*": {{"data_type": "mx_int"}})", i);
  EXPECT_TRUE(refuses_layer(by_auto_round(every_code("q"), many + "}"), "q", NYBBLE_UNSUPPORTED, {"limit is 1024"}));
}

}  // namespace
}  // namespace nybble::test
