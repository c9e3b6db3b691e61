#include "formats/fixture.hpp"

namespace nybble::test {
namespace {

// Neither its rows nor its groups fill their tiles, of which there are two by two.
class Comfy : public FilesTest {
 protected:
  static constexpr int64_t rows = 144;
  static constexpr int64_t groups = 6;

  Comfy() {
    for (char& byte : subscales) byte = static_cast<char>(0x40 + (byte & 0x1f));
  }

  TestTensors layer(const std::string& stem) const {
    return {{stem + ".weight", "U8", {rows, 8 * groups}, codes},
            {stem + ".weight_scale", "F8_E4M3", {256, 8}, in_tiles(subscales, rows, groups)},
            float_tensor(stem + ".weight_scale_2", {}, {0.25})};
  }

  static TestTensors marker(const std::string& stem, const std::string& json) {
    return {{stem + ".comfy_quant", "U8", {std::ssize(json)}, json}};
  }

  static TestMetadata header(const std::string& layers) {
    return {{"_quantization_metadata", R"({"format_version": "1.0", "layers": {)" + layers + "}}"}};
  }

  std::vector<float> weights(int64_t n = rows, int64_t k = 16 * groups) const {
    std::vector<float> values;
    for (int64_t row = 0; row < n; ++row) {
      for (int64_t input = 0; input < k; ++input) {
        const int code = nibble_at(codes, row * 16 * groups + (input ^ 1));
        values.push_back(e2m1(code) * e4m3(subscales[row * groups + input / 16]) / 4);
      }
    }
    return values;
  }

  const std::string codes = random_bytes(rows * groups * 8);
  std::string subscales = random_bytes(rows * groups, 2);
};

TEST_F(Comfy, IsToldByTheHeaderOrByAMarker) {
  for (const Checkpoint& checkpoint :
       {file(layer("m.a"), header(R"("m.a": {"format": "nvfp4", "full_precision_matrix_mult": true})")),
        file(layer("m.a"), header(R"("a": "nvfp4")")), model(layer("m.a") + marker("m.a", R"({"format": "nvfp4"})"))}) {
    EXPECT_TRUE(is_by(checkpoint, "ComfyUI"));
    EXPECT_EQ(checkpoint.entries().size(), 1U);
    EXPECT_TRUE(weights_of(checkpoint.layer("m.a")) == weights());
  }
}

TEST_F(Comfy, PaddingIsDroppedWhereTheFileTellsIt) {
  const auto with_shape = [&](const std::string& shape) {
    return model(layer("a") + marker("a", R"({"format": "nvfp4", "orig_shape": )" + shape + "}"));
  };
  EXPECT_EQ(with_shape("[130, 85]").find("a").shape, (std::vector<int64_t>{130, 85}));
  EXPECT_TRUE(weights_of(with_shape("[130, 85]").layer("a")) == weights(130, 85));
  EXPECT_TRUE(refuses_layer(with_shape("[145, 96]"), "a", NYBBLE_BAD_FILE, {"[145, 96]", "[144, 96]"}));
  EXPECT_TRUE(refuses_layer(with_shape("[144, 48]"), "a", NYBBLE_BAD_FILE, {"orig_shape"}));

  const TestTensors bias{float_tensor("a.bias", {130}, std::vector<float>(130))};
  EXPECT_TRUE(weights_of(file(layer("a") + bias, header(R"("a": "nvfp4")")).layer("a")) == weights(130));
}

TEST_F(Comfy, OtherLayersAreNamedAndSpareTheRest) {
  const Checkpoint checkpoint =
      file(layer("a") + layer("rotated") + layer("new") + layer("broken") + marker("broken", "{") +
               TestTensors{blank_tensor("wide.weight", "I8", {2, 2}, 4), blank_halves("plain.weight", 2, 2)},
           header(R"("a": {"format": "nvfp4", "spin": 1}, "rotated": {"format": "nvfp4", "convrot": true},
                "new": {"format": "nvfp5"}, "wide": {"format": "int8_tensorwise", "convrot": true})"));
  EXPECT_TRUE(weights_of(checkpoint.layer("a")) == weights());
  EXPECT_TRUE(warns_once(checkpoint, {"layers.a.spin"}));
  EXPECT_TRUE(refuses_layer(checkpoint, "rotated", NYBBLE_UNSUPPORTED, {"convrot"}));
  EXPECT_TRUE(refuses_layer(checkpoint, "new", NYBBLE_UNSUPPORTED, {"nvfp5"}));
  EXPECT_TRUE(refuses_layer(checkpoint, "wide", NYBBLE_UNSUPPORTED, {"int8_tensorwise"}));
  EXPECT_TRUE(refuses_layer(checkpoint, "broken", NYBBLE_BAD_FILE, {"comfy_quant"}));
  EXPECT_EQ(checkpoint.find("plain").kind, EntryKind::dense);
}

TEST_F(Comfy, ScalesMustFillTheirTiles) {
  TestTensors tensors = layer("a");
  tensors[1] = {"a.weight_scale", "F8_E4M3", {rows, groups}, subscales};
  EXPECT_TRUE(refuses_layer(file(tensors, header(R"("a": "nvfp4")")), "a", NYBBLE_BAD_FILE, {"256 x 8"}));
}

TEST_F(Comfy, ModelOptsSingleFileIsReadOnlyIfItsScalesCannotBeInTiles) {
  TestMetadata metadata = header(R"("a": {"format": "nvfp4"})");
  metadata["quantization_config"] = R"({"quant_method": "modelopt", "quant_algo": "NVFP4"})";
  TestTensors tensors = layer("a");
  EXPECT_TRUE(refuses_layer(file(tensors, metadata), "a", NYBBLE_UNSUPPORTED, {"does not record"}));
  tensors[1] = {"a.weight_scale", "F8_E4M3", {rows, groups}, subscales};
  EXPECT_TRUE(weights_of(file(tensors, metadata).layer("a")) == weights_of(model(tensors).layer("a")));
}

}  // namespace
}  // namespace nybble::test
