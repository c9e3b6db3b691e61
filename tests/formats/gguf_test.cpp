#include "formats/fixture.hpp"

namespace nybble::test {
namespace {

class Gguf : public FilesTest {
 protected:
  std::filesystem::path write(const std::string& bytes) { return folder.write("model.gguf", bytes); }

  const TestLayer layer = random_layer({.n = 5, .k = 96});
  const TestTensor tensor = q4_0_tensor("a.weight", layer);
};

std::string setting(const std::string& key, uint32_t type, const std::string& value) {
  return gguf_string(key) + bytes_of(type) + value;
}

std::string array_of(uint32_t type, uint64_t count) { return bytes_of(type) + bytes_of(count); }

TEST_F(Gguf, BlockHasItsFirstSixteenCodesInTheLowNibbles) {
  std::string block = bytes_of<uint16_t>(0xb800) + std::string(16, '\x88');  // the scale is -0.5
  block[2] = '\xf0';
  block[17] = '\x79';
  std::vector<float> expected(32);
  expected[0] = 4;
  expected[15] = -0.5;
  expected[16] = -3.5;
  expected[31] = 0.5;
  EXPECT_EQ(weights_of(gguf({{"w", "Q4_0", {32}, block}}).layer("w")), expected);
}

TEST_F(Gguf, ReadsBothVersionsAtAnyAlignment) {
  for (const uint32_t version : {2, 3}) {
    for (const uint32_t alignment : {1, 24, 32, 4096}) {
      const TestTensors tensors{blank_tensor("odd", "24", {3}, 3), tensor};
      EXPECT_TRUE(holds(gguf(tensors, {version, alignment}), "a", layer)) << version << ", " << alignment;
    }
  }
}

TEST_F(Gguf, SkipsSettingsOfEveryType) {
  std::vector<std::string> settings{setting("text", 8, gguf_string("llama")),
                                    setting("words", 9, array_of(8, 2) + gguf_string("a") + gguf_string("")),
                                    setting("nested", 9, array_of(9, 2) + array_of(2, 1) + "xx" + array_of(6, 0))};
  for (const auto& [type, bytes] :
       {std::pair{0, 1}, {1, 1}, {2, 2}, {3, 2}, {4, 4}, {5, 4}, {6, 4}, {7, 1}, {10, 8}, {11, 8}, {12, 8}}) {
    settings.push_back(setting("number", type, std::string(bytes, '\1')));
  }
  EXPECT_TRUE(holds(gguf({tensor}, {.settings = settings}), "a", layer));
}

TEST_F(Gguf, OtherTypesAreNamedAndSpareTheRest) {
  const Checkpoint checkpoint =
      gguf({blank_tensor("old.weight", "31", {4, 32}, 72), blank_tensor("output.weight", "Q6_K", {2, 256}, 420),
            blank_tensor("fork.weight", "140", {1, 32}, 9), blank_tensor("narrow.weight", "Q3_K", {1, 256}, 110),
            blank_tensor("ragged.weight", "Q4_0", {2, 48}, 54), tensor});
  EXPECT_TRUE(refuses_layer(checkpoint, "old", NYBBLE_UNSUPPORTED, {"old.weight", "retired type 31", "Q4_0"}));
  EXPECT_TRUE(refuses_layer(checkpoint, "fork", NYBBLE_UNSUPPORTED, {"unknown type 140"}));
  EXPECT_TRUE(refuses_layer(checkpoint, "narrow", NYBBLE_UNSUPPORTED, {"narrow.weight", "Q3_K"}));
  EXPECT_TRUE(refuses_layer(checkpoint, "ragged", NYBBLE_BAD_FILE, {"rows of 48", "blocks of 32"}));
  EXPECT_EQ(checkpoint.find("output").bytes, 420U);
  EXPECT_TRUE(holds(checkpoint, "a", layer));
}

TEST_F(Gguf, TruncationCostsOnlyTheTensorsThatItCuts) {
  const std::string bytes = gguf_file({tensor, q4_0_tensor("b.weight", layer)});
  const Checkpoint checkpoint(write(bytes.substr(0, bytes.size() - 1)));
  EXPECT_TRUE(holds(checkpoint, "a", layer));
  EXPECT_TRUE(refuses_layer(checkpoint, "b", NYBBLE_BAD_FILE, {"model.gguf is truncated", "b.weight"}));
}

TEST_F(Gguf, RefusesOtherVersions) {
  EXPECT_TRUE(refuses_file(write(gguf_file({}, {.version = 1})), NYBBLE_UNSUPPORTED, {"version 1", "2 and 3"}));
  EXPECT_TRUE(refuses_file(write(gguf_file({}, {.version = 3 << 24})), NYBBLE_UNSUPPORTED, {"big-endian"}));
  EXPECT_TRUE(refuses_file(write("<html>Not found</html>"), NYBBLE_BAD_FILE, {"not a GGUF file"}));
}

TEST_F(Gguf, SplitModelOpensFromAnyPartOrItsFolder) {
  const auto part = [](uint16_t number, const TestTensor& held) {
    return gguf_file({held}, {.settings = {setting("split.no", 2, bytes_of(number)),
                                           setting("split.count", 2, bytes_of<uint16_t>(2))}});
  };
  const std::vector<float> bias{1, 2, 3, 4, 5};
  const auto first = folder.write("split/m-00001-of-00002.gguf", part(0, tensor));
  EXPECT_TRUE(refuses_file(first, NYBBLE_NOT_FOUND, {"m-00002-of-00002.gguf"}));
  const auto second = folder.write("split/m-00002-of-00002.gguf", part(0, tensor));
  EXPECT_TRUE(refuses_file(first, NYBBLE_BAD_FILE, {"m-00002-of-00002.gguf", "part 1 of 2"}));
  EXPECT_TRUE(refuses_file(write(part(0, tensor)), NYBBLE_BAD_FILE, {"one of 2 parts", "-00001-of-00002.gguf"}));

  folder.write(second, part(1, float_tensor("a.bias", {5}, bias)));
  for (const auto& path : {first, second, first.parent_path()}) {
    EXPECT_TRUE(holds(Checkpoint(path), "a", layer)) << path;
    EXPECT_EQ(Checkpoint(path).bias("a"), bias) << path;
  }
}

TEST_F(Gguf, StackOfExpertsIsReadOneAtATime) {
  const TestLayer second = random_layer({.n = 5, .k = 96, .seed = 2});
  const Checkpoint checkpoint =
      gguf({{"up_exps.weight", "Q4_0", {2, 5, 96}, tensor.bytes + q4_0_tensor("", second).bytes}});
  EXPECT_EQ(checkpoint.find("up_exps").experts(), 2);
  EXPECT_EQ(weights_of(checkpoint.expert("up_exps", 0)), layer.weights());
  EXPECT_EQ(weights_of(checkpoint.expert("up_exps", 1)), second.weights());
  EXPECT_TRUE(refuses_layer(checkpoint, "up_exps", NYBBLE_INVALID_ARGUMENT, {"stack of 2 experts"}));
  for (const int64_t index : {-1, 2}) {
    EXPECT_TRUE(fails([&] { checkpoint.expert("up_exps", index); }, NYBBLE_INVALID_ARGUMENT, {"from 0 to 1"}));
  }
}

TEST_F(Gguf, RefusesSizesThatWouldOverflow) {
  const auto refuses = [&](const TestTensors& tensors, const std::vector<std::string>& settings, Words words) {
    return refuses_file(write(gguf_file(tensors, {.settings = settings})), NYBBLE_BAD_FILE, words);
  };
  std::string deep;
  for (int i = 0; i < 100; ++i) deep += array_of(9, 1);
  EXPECT_TRUE(refuses({}, {setting("deep", 9, deep)}, {"nests"}));
  EXPECT_TRUE(refuses({}, {setting("long", 9, array_of(10, uint64_t{1} << 61))}, {"inside its header"}));
  EXPECT_TRUE(refuses({}, {setting("general.alignment", 4, bytes_of<uint32_t>(0))}, {"general.alignment"}));
  EXPECT_TRUE(refuses({{"w", "Q4_0", {int64_t{1} << 32, int64_t{1} << 32}, ""}}, {}, {"'w'", "2^48"}));
  EXPECT_TRUE(refuses({{"w", "Q4_0", {-32, 0}, ""}}, {}, {"2^48"}));
  EXPECT_TRUE(refuses({{"w", "F32", std::vector<int64_t>(9, 1), ""}}, {}, {"8 dimensions"}));
  EXPECT_TRUE(refuses({tensor, tensor}, {}, {"two tensors named 'a.weight'"}));
  EXPECT_TRUE(refuses({{std::string("a\0b", 3), "F32", {0}, ""}}, {}, {"NUL"}));

  std::string bytes = gguf_file({tensor}, {.alignment = 1});
  const std::string far_offset = bytes_of<uint64_t>(-16);
  bytes.replace(bytes.size() - tensor.bytes.size() - 8, 8, far_offset);
  EXPECT_TRUE(refuses_layer(Checkpoint(write(bytes)), "a", NYBBLE_BAD_FILE, {"truncated"}));
  EXPECT_TRUE(refuses_file(write(bytes.replace(8, 8, far_offset)), NYBBLE_BAD_FILE, {"tensors; the limit"}));
  EXPECT_TRUE(refuses_layer(gguf({{"w", "Q4_0", {0, 32}, ""}}), "w", NYBBLE_BAD_FILE, {"0 x 32"}));
}

}  // namespace
}  // namespace nybble::test
