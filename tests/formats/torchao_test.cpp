#include <fmt/format.h>

#include "formats/fixture.hpp"

namespace nybble::test {
namespace {

class Torchao : public FilesTest {
 protected:
  Checkpoint saved(const TestTensors& tensors, const std::string& type, const std::string& attributes) {
    return file(tensors, {{"tensor_names", R"(["a.weight"])"},
                          {"a.weight", fmt::format(R"({{"_type": "{}", "_data": {{{}}}}})", type, attributes)}});
  }

  static std::string unpacked_attributes(const std::string& type, const std::string& block) {
    return fmt::format(R"("target_dtype": {{"_type": "torch.dtype", "_data": "{}"}}, "block_size": {})", type, block);
  }

  static TestTensor signed_bytes(const std::string& name, int64_t rows, const std::vector<int>& values) {
    TestTensor tensor{name, "I8", {rows, std::ssize(values) / rows}, ""};
    for (const int value : values) tensor.bytes += static_cast<char>(value - 8);
    return tensor;
  }
};

TEST_F(Torchao, Int4TensorHasSignedCodesAndTransposedScales) {
  constexpr int64_t n = 3;
  constexpr int64_t k = 48;  // the second group is short
  const std::string codes = random_bytes(2 * n * k / 2);
  const std::vector<float> scales{1, 2, 3, 4, 5, 6, 0.5, 1.5, 2.5, 3.5, 4.5, 5.5};
  const std::vector<float> zeros{9, 8, 7, 6, 5, 4, -0.25, 0.75, -1.25, 1.75, 0, 2.25};
  const Checkpoint checkpoint = saved({{"a._weight_qdata", "I8", {2, n, k / 2}, codes},
                                       float_tensor("a._weight_scale", {2, 2, n}, scales, DType::bf16),
                                       float_tensor("a._weight_zero_point", {2, 2, n}, zeros, DType::bf16)},
                                      "Int4Tensor", R"("block_size": [1, 1, 32], "shape": [2, 3, 48])");
  std::vector<float> expected;
  for (int64_t i = 0; i < n * k; ++i) {
    const int code = nibble_at(codes, n * k + i);
    const int64_t group = 2 * n + i % k / 32 * n + i / k;
    expected.push_back(scales[group] * static_cast<float>(code < 8 ? code : code - 16) + zeros[group]);
  }
  EXPECT_TRUE(is_by(checkpoint, "torchao"));
  EXPECT_EQ(weights_of(checkpoint.expert("a", 1)), expected);
}

TEST_F(Torchao, UnpackedCodesAreReadIfTheyHaveFourBits) {
  const TestLayer layer = random_layer({.n = 5, .k = 96, .zero_points = true});
  TestTensors tensors{signed_bytes("a._weight_qdata", 5, layer.codes),
                      signed_bytes("a._weight_zero_point", 5, layer.zeros),
                      float_tensor("a._weight_scale", {5, 3}, layer.scales)};
  const auto as = [&](const std::string& type, const std::string& block = "[1, 32]") {
    return saved(tensors, "IntxUnpackedToInt8Tensor", unpacked_attributes(type, block));
  };
  EXPECT_TRUE(holds(as("int4"), "a", layer));
  EXPECT_TRUE(refuses_layer(as("int5"), "a", NYBBLE_UNSUPPORTED, {"of int5"}));
  EXPECT_TRUE(refuses_layer(as("int4", "[5, 32]"), "a", NYBBLE_UNSUPPORTED, {"several rows"}));
  EXPECT_TRUE(refuses_layer(as("int4", "[1, 0]"), "a", NYBBLE_BAD_FILE, {"block_size"}));
  tensors[0].bytes[7] = 8;
  EXPECT_TRUE(refuses_layer(as("int4"), "a", NYBBLE_BAD_FILE, {"holds 8"}));
}

TEST_F(Torchao, Fp4IsModelOptsWithItsScalesInRowsOrInTiles) {
  const std::string subscales = "@ABCDEFGHIJK";
  const TestTensor codes{"a._weight_qdata", "U8", {6, 16}, random_bytes(96)};
  const TestTensor global = float_tensor("a._weight_per_tensor_scale", {}, {3});
  const std::vector<float> expected = weights_of(model({{"a.weight", "U8", {6, 16}, codes.bytes},
                                                        {"a.weight_scale", "F8_E4M3", {6, 2}, subscales},
                                                        float_tensor("a.weight_scale_2", {}, {3})})
                                                     .layer("a"));
  const TestTensor in_rows{"a._weight_scale", "F8_E4M3", {6, 2}, subscales};
  const TestTensor tiled{"a._weight_scale", "F8_E4M3", {32, 16}, in_tiles(subscales, 6, 2)};
  EXPECT_EQ(weights_of(saved({codes, in_rows, global}, "NVFP4Tensor", R"("block_size": 16)").layer("a")), expected);
  EXPECT_EQ(
      weights_of(
          saved({codes, tiled, global}, "NVFP4Tensor", R"("block_size": 16, "is_swizzled_scales": true)").layer("a")),
      expected);
}

TEST_F(Torchao, OtherClassesAreNamed) {
  const TestTensors tensors{blank_tensor("a._weight_qdata", "I8", {1, 16}, 16), blank_halves("a._weight_scale", 1, 1),
                            blank_halves("a._weight_zero_point", 1, 1)};
  for (const char* type : {"Int4TilePackedTo4dTensor", "Int4PlainInt32Tensor", "Float8Tensor"}) {
    EXPECT_TRUE(refuses_layer(saved(tensors, type, ""), "a", NYBBLE_UNSUPPORTED, {type}));
  }
  EXPECT_TRUE(refuses_layer(saved(tensors + TestTensors{blank_halves("a._weight_act_pre_scale", 1, 32)}, "Int4Tensor",
                                  R"("block_size": [1, 32])"),
                            "a", NYBBLE_UNSUPPORTED, {"x must first be multiplied"}));
  EXPECT_TRUE(refuses_layer(model(tensors), "a", NYBBLE_BAD_FILE, {"metadata"}));
}

}  // namespace
}  // namespace nybble::test
