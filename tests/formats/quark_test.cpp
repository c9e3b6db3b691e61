// Its integer layers. packings_test.cpp has its FP4.
#include <fmt/format.h>

#include "formats/fixture.hpp"

namespace nybble::test {
namespace {

class Quark : public FilesTest {
 protected:
  Checkpoint as_awq(const TestTensors& tensors, bool zero_point, const std::string& more) {
    return configured(tensors, fmt::format(R"("quant_method": "awq", "zero_point": {}, {})", zero_point, more));
  }

  Checkpoint as_its_own(const TestTensors& tensors, const std::string& weight, const std::string& more) {
    return configured(tensors,
                      R"("quant_method": "quark", "global_quant_config": {"weight": )" + weight + "}, " + more);
  }

  static std::string pack_method(bool ascending) {
    return fmt::format(R"("pack_method": "{}")", ascending ? "order" : "reorder");
  }

  const std::string reordered = R"("export": {"pack_method": "reorder"})";
};

TEST_F(Quark, AwqExportHasEitherOrderAndIsSignedWithoutZeroPoints) {
  for (const bool ascending : {false, true}) {
    for (const bool zero_points : {false, true}) {
      const TestLayer layer = random_layer({.n = 44, .k = 96, .zero_points = zero_points});
      const TestTensors tensors = quark_tensors("a", layer, {.is_signed = !zero_points, .ascending = ascending});
      const Checkpoint checkpoint = as_awq(tensors, zero_points, pack_method(ascending));
      EXPECT_TRUE(is_by(checkpoint, "Quark"));
      EXPECT_TRUE(holds(checkpoint, "a", layer)) << ascending << zero_points;
      EXPECT_EQ(checkpoint.warning("a"), std::nullopt);
    }
  }
}

// As GPTQModel and AutoRound write it.
TEST_F(Quark, SymmetricAwqWithZeroPointsOf8IsUnsigned) {
  const TestLayer layer = random_layer();
  for (const std::string& more : {pack_method(false), std::string(R"("bits": 4)")}) {
    EXPECT_TRUE(holds(as_awq(awq_tensors("a", layer), false, more), "a", layer)) << more;
  }
}

TEST_F(Quark, SignedCodesShowEvenIfTheConfigHasLostItsPackMethod) {
  const TestLayer layer = random_layer();
  const Checkpoint checkpoint = as_awq(quark_tensors("a", layer, {.is_signed = true}), false, R"("bits": 4)");
  EXPECT_TRUE(holds(checkpoint, "a", layer));
  EXPECT_NE(checkpoint.warning("a").value_or("").find("two's complement"), std::string::npos);
}

TEST_F(Quark, SignedZeroPointsUnderAnAwqConfigAreRefused) {
  TestLayer layer = random_layer();
  for (const auto& [least, spread] : {std::pair{6, 4}, {4, 9}, {8, 4}}) {
    for (size_t i = 0; i < layer.zeros.size(); ++i) layer.zeros[i] = least + static_cast<int>(i % spread);
    EXPECT_TRUE(holds(as_awq(awq_tensors("a", layer), true, pack_method(false)), "a", layer));
    EXPECT_TRUE(refuses_layer(as_awq(quark_tensors("a", layer, {.is_signed = true}), true, pack_method(false)), "a",
                              NYBBLE_UNSUPPORTED, {"asymmetric int4"}));
  }
}

TEST_F(Quark, OwnExportHasItsSignInTheConfig) {
  for (const int variant : {0, 1, 2, 3, 4, 5, 6, 7}) {
    const QuarkOptions options{.is_signed = variant % 2 == 1, .ascending = variant / 2 % 2 == 1, .own_names = true};
    const TestLayer layer = random_layer({.zero_points = variant >= 4});
    const Checkpoint checkpoint = as_its_own(quark_tensors("a", layer, options),
                                             options.is_signed ? R"({"dtype": "int4"})" : R"({"dtype": "uint4"})",
                                             R"("export": {)" + pack_method(options.ascending) + "}");
    EXPECT_TRUE(holds(checkpoint, "a", layer)) << variant;
  }
}

TEST_F(Quark, LayersMayHaveTheirOwnSpecs) {
  const TestLayer layer = random_layer({.zero_points = true});
  const auto stored = [&](const std::string& name, bool is_signed) {
    return quark_tensors(name, layer, {.is_signed = is_signed, .own_names = true});
  };
  const Checkpoint checkpoint =
      as_its_own(stored("attn.q", false) + stored("mlp.up", true) + stored("mlp.gate", false) +
                     stored("mlp.down", false) + TestTensors{blank_tensor("attn.o.weight", "F8_E4M3", {2, 2}, 4)},
                 R"({"dtype": "fp8_e4m3"})",
                 reordered + R"(, "layer_type_quant_config": {"Linear": {"weight": {"dtype": "uint4"}}},
      "layer_quant_config": {"mlp.*": {"weight": {"dtype": "int4"}}, "mlp.gate": {"weight": {"dtype": "uint4"}},
                             "*.down": {"weight": {"dtype": "uint4"}}})");
  for (const char* name : {"attn.q", "mlp.up", "mlp.gate"}) EXPECT_TRUE(holds(checkpoint, name, layer)) << name;
  EXPECT_TRUE(refuses_layer(checkpoint, "mlp.down", NYBBLE_UNSUPPORTED, {"patterns"}));
  EXPECT_TRUE(refuses_layer(checkpoint, "attn.o", NYBBLE_UNSUPPORTED, {"F8_E4M3"}));
}

TEST_F(Quark, OtherSpecsAreNamed) {
  const TestTensors tensors = quark_tensors("a", random_layer(), {.own_names = true});
  for (const auto& [weight, words] : {std::pair{R"({"dtype": "int4", "qscheme": "per_channel"})", "per_channel"},
                                      {R"({"dtype": "int4", "ch_axis": 0})", "groups of outputs"},
                                      {R"({"dtype": "uint4", "zero_point_type": "float32"})", "float zero points"},
                                      {R"([{"dtype": "fp8_e4m3"}, {"dtype": "int4"}])", "two stages"},
                                      {R"({"dtype": "int2"})", "no 4-bit data type"}}) {
    EXPECT_TRUE(refuses_layer(as_its_own(tensors, weight, reordered), "a", NYBBLE_UNSUPPORTED, {words}));
  }
  EXPECT_TRUE(refuses_layer(model(tensors), "a", NYBBLE_UNSUPPORTED, {"pack_method"}));
}

}  // namespace
}  // namespace nybble::test
