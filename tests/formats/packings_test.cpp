// The FP4 layouts of safetensors, bitsandbytes and MLX, each against its formula on random codes.
#include <fmt/format.h>

#include "formats/fixture.hpp"

namespace nybble::test {
namespace {

constexpr int64_t n = 6;
constexpr int64_t k = 96;

template <class Formula>
std::vector<float> tabulate(int64_t count, const Formula& formula) {
  std::vector<float> values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = formula(i);
  return values;
}

std::vector<float> ramp(int64_t count, float first, float step) {
  return tabulate(count, [=](int64_t i) { return first + step * static_cast<float>(i); });
}

class Fp4 : public FilesTest {
 protected:
  Fp4() {
    for (char& byte : subscales) byte = static_cast<char>(0x60 + (byte & 0x1e));
  }

  TestTensor codes_as(const std::string& name) const { return {name, "U8", {n, k / 2}, codes}; }
  TestTensor subscales_as(const std::string& name, const std::string& type, int64_t group_size) const {
    return {name, type, {n, k / group_size}, subscales.substr(0, n * k / group_size)};
  }

  std::vector<float> mxfp4() const {
    return tabulate(n * k, [&](int64_t i) { return std::ldexp(e2m1(nibble_at(codes, i)), subscales[i / 32] - 127); });
  }
  std::vector<float> nvfp4(float factor, float divisor) const {
    return tabulate(n * k,
                    [&](int64_t i) { return e4m3(subscales[i / 16]) * factor / divisor * e2m1(nibble_at(codes, i)); });
  }

  const std::string codes = random_bytes(n * k / 2);
  std::string subscales = random_bytes(n * k / 16, 2);
};

TEST_F(Fp4, CompressedTensorsDividesByItsGlobalScale) {
  const Checkpoint checkpoint =
      model({codes_as("nv.weight_packed"), subscales_as("nv.weight_scale", "F8_E4M3", 16),
             float_tensor("nv.weight_global_scale", {1}, {2688.3F}), float_tensor("nv.input_global_scale", {1}, {5}),
             codes_as("mx.weight_packed"), subscales_as("mx.weight_scale", "U8", 32), codes_as("bare.weight_packed"),
             subscales_as("bare.weight_scale", "F8_E4M3", 16), codes_as("odd.weight_packed"),
             blank_tensor("odd.weight_scale", "U8", {5, 3}, 15)});
  EXPECT_EQ(weights_of(checkpoint.layer("nv")), nvfp4(1, 2688.3F));
  EXPECT_EQ(weights_of(checkpoint.layer("mx")), mxfp4());
  EXPECT_TRUE(refuses_layer(checkpoint, "bare", NYBBLE_BAD_FILE, {"weight_global_scale tensor is missing"}));
  EXPECT_TRUE(refuses_layer(checkpoint, "odd", NYBBLE_BAD_FILE, {"odd.weight_scale", "[6, 3]"}));
}

TEST_F(Fp4, ModelOptMultipliesByItsGlobalScale) {
  const TestTensors tensors{codes_as("a.weight"), subscales_as("a.weight_scale", "F8_E4M3", 16),
                            float_tensor("a.weight_scale_2", {}, {3.7e-4F}), float_tensor("a.input_scale", {}, {5})};
  EXPECT_EQ(weights_of(model(tensors).layer("a")), nvfp4(3.7e-4F, 1));
  for (const char* name : {"a.pre_quant_scale", "a.input_quantizer._pre_quant_scale"}) {
    EXPECT_TRUE(refuses_layer(model(tensors + TestTensors{blank_halves(name, 1, k)}), "a", NYBBLE_UNSUPPORTED,
                              {name, "x must first be multiplied"}));
  }
  EXPECT_TRUE(
      refuses_layer(model({tensors[0], blank_halves("a.weight_scale", 12, 1)}), "a", NYBBLE_UNSUPPORTED, {"INT4 AWQ"}));
}

TEST_F(Fp4, ModelOptAndQuarkHaveMxfp4UnderOneName) {
  const TestTensors tensors{codes_as("a.weight"), subscales_as("a.weight_scale", "U8", 32)};
  const Checkpoint by_modelopt =
      model(tensors, R"({"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "MXFP4", "group_size": 32}})",
            "hf_quant_config.json");
  EXPECT_TRUE(is_by(by_modelopt, "ModelOpt"));
  EXPECT_EQ(weights_of(by_modelopt.layer("a")), mxfp4());

  const auto by_quark = [&](const char* scales) {
    return configured(tensors, fmt::format(R"("quant_method": "quark", "global_quant_config":
                                              {{"weight": {{"dtype": "fp4", "scale_format": "{}"}}}})",
                                           scales));
  };
  EXPECT_TRUE(is_by(by_quark("e8m0"), "Quark"));
  EXPECT_EQ(weights_of(by_quark("e8m0").layer("a")), mxfp4());
  EXPECT_TRUE(refuses_layer(by_quark("e5m3"), "a", NYBBLE_UNSUPPORTED, {"E5M3"}));
}

TEST_F(Fp4, WellFormedVariantsAreUnsupportedAndNotDamaged) {
  const auto refuses = [&](const std::string& type, int64_t group_size, Words words) {
    return refuses_layer(model({codes_as("a.weight_packed"), subscales_as("a.weight_scale", type, group_size),
                                float_tensor("a.weight_global_scale", {}, {1})}),
                         "a", NYBBLE_UNSUPPORTED, words);
  };
  EXPECT_TRUE(refuses("U8", 16, {"E5M3"}));
  EXPECT_TRUE(refuses("U8", 48, {"MXFP6"}));
  EXPECT_TRUE(refuses("F8_E4M3", 32, {"every 16 bytes"}));
  EXPECT_TRUE(refuses("F8_E5M2", 16, {"F8_E5M2 scales"}));
}

TEST_F(Fp4, MlxHasAGlobalScaleForEachExpert) {
  const Checkpoint checkpoint = model({{"a.weight", "U32", {2, n / 2, k / 8}, codes},
                                       {"a.scales", "U8", {2, n / 2, k / 16}, subscales},
                                       float_tensor("a.global_scale", {2}, {1, 2688 * 4})});
  const std::vector<float> weights = nvfp4(4, 1);
  EXPECT_EQ(weights_of(checkpoint.expert("a", 1)), std::vector(weights.begin() + n * k / 2, weights.end()));
}

TEST_F(Fp4, GptOssHasStacksOfExpertsUnderEitherNaming) {
  const std::vector<float> weights = mxfp4();
  const std::vector<float> bias = ramp(n, 1, 1);
  for (const std::string joint : {"_", "_weight."}) {
    const Checkpoint checkpoint =
        model({{"mlp.down" + joint + "blocks", "U8", {2, n / 2, k / 32, 16}, codes},
               {"mlp.down" + joint + "scales", "U8", {2, n / 2, k / 32}, subscales.substr(0, n * k / 32)},
               float_tensor("mlp.down_bias", {2, n / 2}, bias, DType::bf16)});
    EXPECT_EQ(checkpoint.entries().size(), 1U);
    EXPECT_EQ(checkpoint.find("mlp.down").shape, (std::vector<int64_t>{2, n / 2, k}));
    EXPECT_EQ(weights_of(checkpoint.expert("mlp.down", 1)), std::vector(weights.begin() + n * k / 2, weights.end()));
    EXPECT_EQ(checkpoint.bias("mlp.down"), bias);
  }
}

TEST_F(Fp4, MlxModeIsToldByTheScales) {
  const Checkpoint checkpoint = model({{"mx.weight", "U32", {n, k / 8}, codes},
                                       subscales_as("mx.scales", "U8", 32),
                                       {"nv.weight", "U32", {n, k / 8}, codes},
                                       subscales_as("nv.scales", "U8", 16),
                                       blank_tensor("wide.weight", "U32", {1, 8}, 32),
                                       blank_tensor("wide.scales", "U8", {1, 1}, 1)});
  EXPECT_EQ(weights_of(checkpoint.layer("mx")), mxfp4());
  EXPECT_EQ(weights_of(checkpoint.layer("nv")), nvfp4(1, 1));
  EXPECT_EQ(checkpoint.find("wide").format, "MLX MXFP8");
}

using Mlx = FilesTest;

TEST_F(Mlx, AffineLayerTakesItsBitsFromTheConfig) {
  const std::string codes = random_bytes(n * k / 2);
  const std::vector<float> scales = ramp(n * 3, -1, 0.125);
  const std::vector<float> offsets = ramp(n * 3, 3, -0.25);
  const TestTensors tensors{{"Up.weight", "U32", {n, k / 8}, codes},
                            float_tensor("Up.scales", {n, 3}, scales, DType::bf16),
                            float_tensor("Up.biases", {n, 3}, offsets, DType::bf16)};
  const auto expected =
      tabulate(n * k, [&](int64_t i) { return scales[i / 32] * nibble_at(codes, i) + offsets[i / 32]; });
  for (const char* config :
       {R"({"quantization": {"bits": 4}})", R"({"quantization": {"bits": 8, "Up": {"bits": 4}}})"}) {
    EXPECT_EQ(weights_of(model(tensors, config).layer("Up")), expected);
    EXPECT_EQ(model(tensors, config).bias("Up"), std::nullopt);
  }
  EXPECT_TRUE(refuses_layer(model(tensors, R"({"quantization": {"bits": 4, "Up": {"bits": 3}}})"), "Up",
                            NYBBLE_UNSUPPORTED, {"3-bit MLX"}));
  EXPECT_TRUE(refuses_layer(model(tensors), "Up", NYBBLE_BAD_FILE, {"config.json"}));
}

TEST_F(Mlx, OnlyItsOwnSettingsCountAndMustFitTheShapes) {
  const TestTensors tensors{blank_tensor("a.weight", "U32", {1, 16}, 64), blank_halves("a.scales", 1, 2),
                            blank_halves("a.biases", 1, 2)};
  const Checkpoint converted =
      model(tensors, R"({"quantization_config": {"quant_method": "awq", "bits": 4, "zero_point": true},
                         "quantization": {"bits": 8, "group_size": 32, "a": true, "b.gate": false}})");
  EXPECT_TRUE(is_by(converted, "MLX"));
  EXPECT_EQ(converted.find("a").format, "MLX 8-bit");
  EXPECT_TRUE(refuses_layer(configured(tensors, R"("bits": 4, "group_size": 32, "x.a": {"bits": 8})"), "a",
                            NYBBLE_UNSUPPORTED, {"groups of 32"}));
  EXPECT_TRUE(refuses_layer(configured(tensors, R"("bits": 4, "a": {"mode": "nf4"})"), "a", NYBBLE_UNSUPPORTED,
                            {"a.mode is 'nf4'"}));
  EXPECT_TRUE(warns_once(configured(tensors, R"("bits": 4, "rotated": true)"), {"'rotated'"}));
}

class Bitsandbytes : public FilesTest {
 protected:
  TestTensors layer(const std::string& state, const TestTensors& scales) const {
    return TestTensors{{"a.weight", "BF16", {n * k / 4, 1}, codes},
                       float_tensor("a.weight.quant_map", {16}, table),
                       {"a.weight.quant_state.bitsandbytes__fp4", "U8", {std::ssize(state)}, state}} +
           scales;
  }

  // The first code of a byte is in its high nibble.
  std::vector<float> weights(const std::vector<float>& scales, int64_t block_size) const {
    return tabulate(n * k, [&](int64_t i) { return table[nibble_at(codes, i ^ 1)] * scales[i / block_size]; });
  }

  const std::string codes = random_bytes(n * k / 2);
  const std::vector<float> table = ramp(16, 0.9F, -0.13F);
};

TEST_F(Bitsandbytes, BlocksMayCrossRows) {
  for (const int64_t size : {32, 64, 128, 4096}) {
    const std::vector<float> scales = ramp((n * k + size - 1) / size, 0.3F, 0.07F);
    const TestTensors tensors = layer(fmt::format(R"({{"blocksize": {}, "shape": [6, 96]}})", size),
                                      {float_tensor("a.weight.absmax", {std::ssize(scales)}, scales)});
    EXPECT_EQ(weights_of(model(tensors).layer("a")), weights(scales, size)) << size;
  }
}

TEST_F(Bitsandbytes, ScalesMayBeQuantizedThemselves) {
  const std::string bytes = random_bytes(9, 3);
  const std::vector<float> levels = ramp(256, -1, 0.0078F);
  const std::vector<float> factors{0.02F, 0.03F, 0.05F};
  const TestTensors tensors =
      layer(R"({"blocksize": 64, "shape": [6, 96], "nested_blocksize": 4, "nested_offset": 0.11})",
            {{"a.weight.absmax", "U8", {9}, bytes},
             float_tensor("a.weight.nested_quant_map", {256}, levels),
             float_tensor("a.weight.nested_absmax", {3}, factors)});
  const auto scales =
      tabulate(9, [&](int64_t i) { return levels[static_cast<uint8_t>(bytes[i])] * factors[i / 4] + 0.11F; });
  EXPECT_EQ(weights_of(model(tensors).layer("a")), weights(scales, 64));
}

TEST_F(Bitsandbytes, RefusesAStateThatItCannotFollow) {
  const auto refuses = [&](const std::string& state, nybble_status status, Words words) {
    return refuses_layer(model(layer(state, {float_tensor("a.weight.absmax", {9}, ramp(9, 1, 1))})), "a", status,
                         words);
  };
  EXPECT_TRUE(refuses(R"({"blocksize": 64, "shape": [8, 72]})", NYBBLE_UNSUPPORTED, {"cross rows of 72"}));
  EXPECT_TRUE(refuses(R"({"blocksize": 64, "shape": [7, 96]})", NYBBLE_BAD_FILE, {"288 bytes"}));
  EXPECT_TRUE(refuses(R"({"blocksize": 32, "shape": [6, 96]})", NYBBLE_BAD_FILE, {"absmax", "[18]"}));
  EXPECT_TRUE(refuses(R"({"blocksize": 0, "shape": [6, 96]})", NYBBLE_BAD_FILE, {"blocksize"}));
  EXPECT_TRUE(refuses(R"({"blocksize": 64, "shape": [-6, 96]})", NYBBLE_BAD_FILE, {"shape"}));
  EXPECT_TRUE(refuses("{", NYBBLE_BAD_FILE, {"quant_state", "not JSON"}));
}

}  // namespace
}  // namespace nybble::test
