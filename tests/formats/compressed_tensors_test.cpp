// The integer layout. packings_test.cpp has the two of FP4.
#include <fmt/format.h>

#include <algorithm>

#include "formats/fixture.hpp"

namespace nybble::test {
namespace {

using CompressedTensors = FilesTest;

std::string config_with(const std::string& weights, const std::string& more = "") {
  return R"({"quantization_config": {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": {)" +
         weights + "}}}" + more + "}}";
}

TEST_F(CompressedTensors, ReadsEveryShapeAndOrder) {
  for (LayerOptions options :
       std::vector<LayerOptions>{{.n = 8, .k = 16, .group_size = 16},
                                 {.n = 136, .k = 384, .group_size = 128, .scale_type = DType::bf16},
                                 {.n = 13, .k = 77, .group_size = 48, .scale_type = DType::f32},
                                 {.n = 1, .k = 201, .group_size = 201}}) {
    for (const int variant : {0, 1, 2, 3}) {
      options.zero_points = variant % 2 == 1;
      options.act_order = variant / 2 == 1;
      const TestLayer layer = random_layer(options);
      const std::string config =
          config_with(fmt::format(R"("group_size": {}, "symmetric": {})", layer.group_size, !layer.zero_points));
      EXPECT_TRUE(holds(model(compressed_tensors("a", layer), config), "a", layer)) << layer.k << ", " << variant;
    }
  }
}

TEST_F(CompressedTensors, ShardsWithoutAnIndexAreReadAllOrNotAtAll) {
  const TestLayer layer = random_layer({.act_order = true});
  TestTensors tensors = compressed_tensors("a", layer);
  const TestTensors index{tensors.back()};
  ASSERT_EQ(index[0].name, "a.weight_g_idx");
  tensors.pop_back();
  const auto first = folder.write("m/model-00001-of-00002.safetensors", safetensors_file(tensors));
  for (const auto& path : {first, first.parent_path()})
    EXPECT_TRUE(refuses_file(path, NYBBLE_BAD_FILE, {"2 shards", "only 1"}));
  folder.write("m/model-00002-of-00002.safetensors", safetensors_file(index));
  for (const auto& path : {first, first.parent_path()}) EXPECT_TRUE(holds(Checkpoint(path), "a", layer));
}

TEST_F(CompressedTensors, RefusesAShapeWithOtherRows) {
  TestTensors tensors = compressed_tensors("a", random_layer({.n = 8, .k = 64}));
  std::ranges::find(tensors, "a.weight_shape", &TestTensor::name)->bytes = bytes_of(std::vector<int64_t>{16, 64});
  EXPECT_TRUE(refuses_layer(model(tensors), "a", NYBBLE_BAD_FILE, {"16 rows", "has 8"}));
}

TEST_F(CompressedTensors, RefusesCodesWithoutRows) {
  TestTensors tensors = compressed_tensors("a", random_layer());
  tensors[0].shape = {128};
  EXPECT_TRUE(refuses_layer(model(tensors), "a", NYBBLE_UNSUPPORTED, {"neither a matrix"}));
}

TEST_F(CompressedTensors, IndexOfMinusOnesMeansInOrder) {
  const TestLayer layer = random_layer();
  const TestTensors index{{"a.weight_g_idx", "I32", {64}, bytes_of(std::vector(64, -1))}};
  EXPECT_TRUE(holds(model(compressed_tensors("a", layer) + index), "a", layer));
}

TEST_F(CompressedTensors, OneScaleAndUnpackedZeroMayServeManyRows) {
  TestLayer layer = random_layer({.n = 6, .k = 64, .group_size = 64});
  TestTensors tensors = compressed_tensors("a", layer);
  tensors[1] = float_tensor("a.weight_scale", {1}, {0.5});
  tensors.push_back({"a.weight_zero_point", "I8", {1}, "\xfd"});
  std::ranges::fill(layer.scales, 0.5);
  std::ranges::fill(layer.zeros, 5);
  EXPECT_TRUE(holds(model(tensors), "a", layer));
  tensors.back().bytes = "\x08";
  EXPECT_TRUE(refuses_layer(model(tensors), "a", NYBBLE_BAD_FILE, {"zero point of 8"}));

  layer = random_layer({.n = 6, .k = 64, .group_size = 32});
  layer.scales = {1, 2, 1, 2, 1, 2, 1, 2, 3, 4, 3, 4};
  tensors = compressed_tensors("a", layer);
  tensors[1] = float_tensor("a.weight_scale", {2, 2}, {1, 2, 3, 4});
  EXPECT_TRUE(holds(model(tensors, config_with(R"("block_structure": [4, 32])")), "a", layer));
  EXPECT_TRUE(refuses_layer(model(tensors), "a", NYBBLE_BAD_FILE, {"block_structure"}));
}

TEST_F(CompressedTensors, StackOfExperts) {
  const TestLayer second = random_layer({.zero_points = true, .seed = 2});
  TestTensors stack = compressed_tensors("a", random_layer({.zero_points = true}));
  for (const int i : {0, 1, 3}) {
    stack[i].shape.insert(stack[i].shape.begin(), 2);
    stack[i].bytes += compressed_tensors("a", second)[i].bytes;
  }
  stack[2] = {"a.weight_shape", "I32", {3}, bytes_of(std::array{2, 16, 64})};
  EXPECT_EQ(weights_of(model(stack).expert("a", 1)), second.weights());
}

TEST_F(CompressedTensors, RefusesWhatItCannotReadExactly) {
  const TestTensors tensors = compressed_tensors("a", random_layer());
  const auto with_codes = [&](int64_t words) {
    return model({blank_words("a.weight_packed", 16, words), tensors[1], tensors[2]});
  };
  EXPECT_TRUE(refuses_layer(with_codes(4), "a", NYBBLE_UNSUPPORTED, {"2-bit compressed-tensors"}));
  EXPECT_TRUE(refuses_layer(with_codes(6), "a", NYBBLE_UNSUPPORTED, {"3-bit compressed-tensors"}));
  EXPECT_TRUE(refuses_layer(with_codes(9), "a", NYBBLE_BAD_FILE, {"rows of 64 codes"}));
  EXPECT_TRUE(refuses_layer(model({tensors[0], tensors[1]}), "a", NYBBLE_BAD_FILE, {"weight_shape tensor is missing"}));
  EXPECT_TRUE(refuses_layer(model(tensors, config_with(R"("symmetric": false)")), "a", NYBBLE_BAD_FILE,
                            {"weight_zero_point tensor is missing"}));
  const std::string rotated = R"(, "transform_config": {"config_groups": {"v": {"apply": [{"location": "input"}]}}})";
  EXPECT_TRUE(refuses_layer(model(tensors, config_with("", rotated)), "a", NYBBLE_UNSUPPORTED, {"transform_config"}));
}

}  // namespace
}  // namespace nybble::test
