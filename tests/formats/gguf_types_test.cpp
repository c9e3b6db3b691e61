// Each quantized type of GGUF against its formula, on blocks of random bytes.
#include <functional>

#include "core/dtype.hpp"
#include "core/refusal.hpp"
#include "formats/fixture.hpp"

namespace nybble::test {
namespace {

// One block, addressed in bytes.
struct Block {
  int byte(int at) const { return static_cast<uint8_t>(bytes.at(at)); }
  int signed_byte(int at) const { return static_cast<int8_t>(bytes.at(at)); }
  int bits(int at, int first, int count) const { return byte(at + first / 8) >> first % 8 & ((1 << count) - 1); }
  float half(int at) const { return impl::f16_to_float(byte(at) + 256 * byte(at + 1)); }

  // Code i of the 2 * width that start at `at`.
  int split(int at, int width, int i) const { return bits(at + i % width, i / width * 4, 4); }

  // Q4_K's and Q5_K's, given the code.
  float k_weight(int i, int code) const {
    const int j = i / 32;
    const int scale = j < 4 ? byte(4 + j) % 64 : byte(8 + j) % 16 + 16 * (byte(j) / 64);
    const int minimum = j < 4 ? byte(8 + j) % 64 : byte(8 + j) / 16 + 16 * (byte(4 + j) / 64);
    return half(0) * scale * code - half(2) * minimum;
  }

  std::string_view bytes;
};

struct Type {
  std::string name;
  int weights;
  int bytes;
  std::vector<int> exponent_bytes;  // which are kept from making infinities
  std::function<float(Block, int)> weight;
};

std::ostream& operator<<(std::ostream& out, const Type& type) { return out << type.name; }

constexpr std::array iq4{-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};

std::vector<Type> types() {
  return {
      {"Q4_0", 32, 18, {1}, [](Block b, int i) { return b.half(0) * (b.split(2, 16, i) - 8); }},
      {"Q4_1", 32, 20, {1, 3}, [](Block b, int i) { return b.half(0) * b.split(4, 16, i) + b.half(2); }},
      {"Q4_K", 256, 144, {1, 3}, [](Block b, int i) { return b.k_weight(i, b.split(16 + i / 64 * 32, 32, i % 64)); }},
      {"IQ4_NL", 32, 18, {1}, [](Block b, int i) { return b.half(0) * iq4.at(b.split(2, 16, i)); }},
      {"IQ4_XS",
       256,
       136,
       {1},
       [](Block b, int i) {
         const int j = i / 32;
         return b.half(0) * (b.bits(4, 4 * j, 4) + 16 * b.bits(2, 2 * j, 2) - 32) *
                iq4.at(b.split(8 + 16 * j, 16, i % 32));
       }},
      {"MXFP4", 32, 17, {0}, [](Block b, int i) { return std::ldexp(e2m1(b.split(1, 16, i)), b.byte(0) - 127); }},
      {"NVFP4",
       64,
       36,
       {0, 1, 2, 3},
       [](Block b, int i) { return e4m3(b.byte(i / 16) % 128) * e2m1(b.split(4 + i / 16 * 8, 8, i % 16)); }},
      {"Q5_0", 32, 22, {1}, [](Block b, int i) { return b.half(0) * (b.split(6, 16, i) + 16 * b.bits(2, i, 1) - 16); }},
      {"Q5_1",
       32,
       24,
       {1, 3},
       [](Block b, int i) { return b.half(0) * (b.split(8, 16, i) + 16 * b.bits(4, i, 1)) + b.half(2); }},
      {"Q5_K",
       256,
       176,
       {1, 3},
       [](Block b, int i) {
         return b.k_weight(i, b.split(48 + i / 64 * 32, 32, i % 64) + 16 * b.bits(16 + i % 32, i / 32, 1));
       }},
      {"Q6_K",
       256,
       210,
       {209},
       [](Block b, int i) {
         const int code =
             b.split(i / 128 * 64, 64, i % 128) + 16 * b.bits(128 + i / 128 * 32 + i % 32, i / 32 % 4 * 2, 2);
         return b.half(208) * b.signed_byte(192 + i / 16) * (code - 32);
       }},
      {"Q8_0", 32, 34, {1}, [](Block b, int i) { return b.half(0) * b.signed_byte(2 + i); }}};
}

class GgufType : public FilesTest, public testing::WithParamInterface<Type> {};
INSTANTIATE_TEST_SUITE_P(, GgufType, testing::ValuesIn(types()), testing::PrintToStringParamName());

TEST_P(GgufType, FollowsItsFormula) {
  const Type& type = GetParam();
  constexpr int64_t n = 5;
  const int64_t k = 3 * type.weights;
  std::string bytes;
  std::vector<float> expected;
  for (unsigned seed = 0; seed < 3 * n; ++seed) {
    std::string block = random_bytes(type.bytes, seed);
    for (const int at : type.exponent_bytes) block[at] = static_cast<char>((block[at] & 0xbf) | 0x08);
    for (int i = 0; i < type.weights; ++i) expected.push_back(type.weight({block}, i));
    bytes += block;
  }
  const Checkpoint checkpoint = gguf({{"w.weight", type.name, {n, k}, bytes}});
  const Entry entry = checkpoint.find("w");
  EXPECT_EQ(entry.kind, EntryKind::layer);
  EXPECT_EQ(entry.format, type.name);
  EXPECT_EQ(weights_of(checkpoint.layer("w")), expected);
  EXPECT_EQ(weights_of(from_gguf(type.name.c_str(), std::as_bytes(std::span(bytes)), n, k)), expected);
  if (checkpoint.layer("w").code_bits() > 4) {
    EXPECT_EQ(tensor_values(checkpoint, "w", n, k), expected);
  }
}

TEST(GgufBlocks, AreRefusedUnlessTheirTypeShapeAndSizeAgree) {
  const std::vector<std::byte> blocks(2 * 144);
  EXPECT_NO_THROW(from_gguf("Q4_K", blocks, 2, 256));
  EXPECT_TRUE(
      refuses([&] { from_gguf("Q3_K", blocks, 2, 256); }, "'Q3_K'; it must be one of Q4_0", NYBBLE_UNSUPPORTED));
  EXPECT_TRUE(refuses([&] { from_gguf("Q4_K", blocks, 4, 128); }, "multiple of 256"));
  EXPECT_TRUE(refuses([&] { from_gguf("Q4_K", blocks, 3, 256); }, "288 bytes; 3 x 256 weights of Q4_K take 432"));
  EXPECT_TRUE(refuses([&] { from_gguf("Q4_K", blocks, 0, 256); }, "is 0"));
  EXPECT_TRUE(refuses([&] { from_gguf("Q4_K", blocks, 2, -256); }, "is -256"));
  EXPECT_TRUE(refuses([&] { from_gguf(nullptr, blocks, 2, 256); }, "null"));
}

using GgufNvfp4 = FilesTest;

TEST_F(GgufNvfp4, HasAFactorForEachExpertAndReadsNanAsZero) {
  const std::string block = "\x38\x7f\x38\x38" + std::string(32, '\x22');  // scales and codes of 1
  const Checkpoint checkpoint =
      gguf({{"w.weight", "NVFP4", {2, 1, 64}, block + block}, float_tensor("w.scale", {2}, {3, 0.25})});
  for (const auto& [expert, factor] : {std::pair{0, 3.0F}, {1, 0.25F}}) {
    std::vector expected(64, factor);
    std::fill_n(&expected[16], 16, 0);
    EXPECT_EQ(weights_of(checkpoint.expert("w", expert)), expected);
  }
}

TEST_F(GgufNvfp4, RefusesAScaleThatIsNoNumber) {
  EXPECT_TRUE(
      refuses_layer(gguf({{"w.weight", "NVFP4", {1, 64}, std::string(36, '\xff')}}), "w", NYBBLE_BAD_FILE, {"0xff"}));
}

}  // namespace
}  // namespace nybble::test
