// Layers of 5, 6 and 8 bits in safetensors files.
#include <fmt/format.h>

#include <numeric>

#include "formats/fixture.hpp"

namespace nybble::test::wide {
namespace {

constexpr int64_t n = 12;
constexpr int64_t k = 96;

int code_at(std::string_view bytes, int64_t index, int bits) {
  int code = 0;
  for (int64_t bit = 0; bit < bits; ++bit)
    code |= (bytes.at((index * bits + bit) / 8) >> (index * bits + bit) % 8 & 1) << bit;
  return code;
}

float signed_e4m3(int byte) {
  const float magnitude = byte % 128 < 8 ? std::ldexp(static_cast<float>(byte % 8), -9) : e4m3(byte % 128);
  return byte < 128 ? magnitude : -magnitude;
}

template <class Weight>
std::vector<float> matrix_of(const Weight& weight) {
  std::vector<float> weights;
  for (int64_t i = 0; i < n * k; ++i) weights.push_back(weight(i / k, i % k));
  return weights;
}

class Wide : public FilesTest {
 protected:
  Wide() {
    for (char& code : codes) code = static_cast<char>((code & 0x7f) == 0x7f ? 0 : code);
  }

  static float scale(int64_t index) { return 0.25F * static_cast<float>(index + 1); }
  static TestTensor scales(const std::string& name, const std::vector<int64_t>& shape) {
    std::vector<float> values(std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies()));
    for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = scale(i);
    return float_tensor(name, shape, values, DType::f32);
  }
  int byte(int64_t row, int64_t column) const { return code_at(codes, row * k + column, 8); }

  std::string codes = random_bytes(n * k);  // none is NaN
};

TEST_F(Wide, Fp8HasAScaleForTheMatrixARowOrABlock) {
  struct Grid {
    const char* name;
    std::vector<int64_t> shape;
    int64_t rows;  // of a block
    int64_t columns;
  };
  for (const Grid& grid : {Grid{"a.weight_scale", {}, n, k},
                           {"a.weight_scale", {1}, n, k},
                           {"a.weight_scale", {n}, 1, k},
                           {"a.weight_scale", {n, 1}, 1, k},
                           {"a.weight_scale_inv", {2, 2}, 8, 64},
                           {"a.weight_scale", {2, 1, 2, 1}, 8, 64}}) {
    const Checkpoint checkpoint = configured({{"a.weight", "F8_E4M3", {n, k}, codes},
                                              scales(grid.name, grid.shape),
                                              scales("a.input_scale", {}),
                                              scales("a.activation_scale", {})},
                                             R"("quant_method": "fp8", "weight_block_size": [8, 64])");
    EXPECT_TRUE(is_by(checkpoint, "FP8"));
    EXPECT_EQ(weights_of(checkpoint.layer("a")), matrix_of([&](int64_t row, int64_t column) {
                return signed_e4m3(byte(row, column)) *
                       scale(row / grid.rows * ((k - 1) / grid.columns + 1) + column / grid.columns);
              }));
  }
}

TEST_F(Wide, Mxfp8IsTheSameInBytesAndInMlxsWords) {
  std::string exponents = random_bytes(n * k / 32);
  for (char& exponent : exponents) exponent = static_cast<char>(120 + (exponent & 7));
  const Checkpoint checkpoint = model({{"a.weight", "F8_E4M3", {n, k}, codes},
                                       {"a.weight_scale", "U8", {n, k / 32}, exponents},
                                       {"b.weight", "U32", {n, k / 4}, codes},
                                       {"b.scales", "U8", {n, k / 32}, exponents}});
  const auto expected = matrix_of([&](int64_t row, int64_t column) {
    return std::ldexp(signed_e4m3(byte(row, column)), exponents[(row * k + column) / 32] - 127);
  });
  EXPECT_EQ(weights_of(checkpoint.layer("a")), expected);
  EXPECT_EQ(weights_of(checkpoint.layer("b")), expected);
}

TEST_F(Wide, Fp8IsRefusedWhereItsMeaningIsOpen) {
  const TestTensor weight{"a.weight", "F8_E4M3", {n, k}, codes};
  EXPECT_TRUE(refuses_layer(model({weight}), "a", NYBBLE_UNSUPPORTED, {"F8_E4M3"}));
  EXPECT_TRUE(
      refuses_layer(model({weight, scales("a.weight_scale", {2, 1})}), "a", NYBBLE_BAD_FILE, {"2 rows of scales"}));
  EXPECT_TRUE(refuses_layer(model({weight, scales("a.weight_scale", {5})}), "a", NYBBLE_BAD_FILE, {"a.weight_scale"}));
  EXPECT_TRUE(refuses_layer(model({weight, scales("a.weight_scale", {1}), scales("a.weight_scale_inv", {1})}), "a",
                            NYBBLE_UNSUPPORTED, {"weight_scale_inv"}));
  EXPECT_TRUE(refuses_layer(model({{"a.weight", "F8_E5M2", {n, k}, codes}, scales("a.weight_scale", {1})}), "a",
                            NYBBLE_UNSUPPORTED, {"F8_E5M2"}));
  codes[100] = '\xff';
  EXPECT_TRUE(refuses_layer(model({{"a.weight", "F8_E4M3", {n, k}, codes}, scales("a.weight_scale", {1})}), "a",
                            NYBBLE_BAD_FILE, {"NaN"}));
}

TEST_F(Wide, CompressedTensorsHasBytesOrWords) {
  const std::string settings = R"("quant_method": "compressed-tensors")";
  const TestTensors bytes{{"a.weight", "I8", {n, k}, codes}, scales("a.weight_scale", {n, 1})};
  EXPECT_EQ(weights_of(configured(bytes, settings).layer("a")), matrix_of([&](int64_t row, int64_t column) {
              return scale(row) * static_cast<int8_t>(byte(row, column));
            }));
  EXPECT_TRUE(refuses_layer(model(bytes), "a", NYBBLE_UNSUPPORTED, {"I8"}));

  const std::string zeros = random_bytes(n * 3, 2);
  const TestTensors words{{"a.weight_packed", "I32", {n, k / 4}, codes},
                          scales("a.weight_scale", {n, 3}),
                          {"a.weight_zero_point", "I32", {n / 4, 3}, zeros},
                          {"a.weight_shape", "I64", {2}, bytes_of(std::vector{n, k})}};
  EXPECT_EQ(weights_of(configured(words, settings).layer("a")), matrix_of([&](int64_t row, int64_t column) {
              const int zero = code_at(zeros, (row / 4 * 3 + column / 32) * 4 + row % 4, 8);
              return scale(row * 3 + column / 32) * static_cast<float>(byte(row, column) - zero);
            }));
  EXPECT_TRUE(refuses_layer(configured(words, settings + R"(, "config_groups": {"g": {"weights": {"num_bits": 7}}})"),
                            "a", NYBBLE_UNSUPPORTED, {"7-bit"}));
}

TEST_F(Wide, GptqHasFourCodesInAWord) {
  std::string zeros = random_bytes(3 * n, 2);
  for (char& zero : zeros) zero = static_cast<char>(zero == '\xff' ? 0 : zero);
  for (const int less : {0, 1}) {
    const Checkpoint checkpoint = configured(
        {{"a.qweight", "I32", {k / 4, n}, codes}, {"a.qzeros", "I32", {3, n / 4}, zeros}, scales("a.scales", {3, n})},
        fmt::format(R"("quant_method": "gptq", "sym": false, "checkpoint_format": "{}")",
                    less == 1 ? "gptq" : "gptq_v2"));
    EXPECT_EQ(weights_of(checkpoint.layer("a")), matrix_of([&](int64_t row, int64_t column) {
                const int code = code_at(codes, (column / 4 * n + row) * 4 + column % 4, 8);
                return scale(column / 32 * n + row) *
                       static_cast<float>(code - code_at(zeros, column / 32 * n + row, 8) - less);
              }));
  }
}

TEST_F(Wide, MlxHasAStreamOfBits) {
  for (const int bits : {5, 6, 8}) {
    const Checkpoint checkpoint =
        model({{"a.weight", "U32", {n, k * bits / 32}, codes.substr(0, n * k * bits / 8)},
               scales("a.scales", {n, 3}),
               scales("a.biases", {n, 3})},
              fmt::format(R"({{"quantization": {{"bits": 4, "a": {{"bits": {}, "group_size": 32}}}}}})", bits));
    EXPECT_EQ(weights_of(checkpoint.layer("a")), matrix_of([&](int64_t row, int64_t column) {
                return scale(row * 3 + column / 32) * static_cast<float>(code_at(codes, row * k + column, bits) + 1);
              }))
        << bits;
  }
}

TEST_F(Wide, GgufsWiderLayersStillReadAsTensors) {
  const Checkpoint checkpoint = gguf({blank_tensor("a.weight", "Q8_0", {2, 32}, 68), scales("a.bias", {2}),
                                      blank_tensor("vector.weight", "Q8_0", {32}, 34)});
  EXPECT_EQ(checkpoint.find("a.weight").kind, EntryKind::layer);
  EXPECT_EQ(checkpoint.find("vector.weight").kind, EntryKind::dense);
  EXPECT_EQ(tensor_values(checkpoint, "a.weight", 2, 32), std::vector<float>(64));
  EXPECT_EQ(tensor_values(checkpoint, "a.bias", 1, 2), checkpoint.bias("a"));
}

TEST_F(Wide, ArraysAreNeverTakenForNibbles) {
  const QuantizedMatrix matrix = gguf({blank_tensor("a.weight", "Q8_0", {2, 32}, 68)}).layer("a");
  EXPECT_TRUE(fails([&] { matrix.arrays(); }, NYBBLE_UNSUPPORTED, {"8 bits", "wide_arrays"}));
  EXPECT_EQ(matrix.wide_arrays().code_bits, 8);
  nybble_arrays released = NYBBLE_ARRAYS_INIT;
  released.struct_size = offsetof(nybble_arrays, code_bits);
  EXPECT_EQ(nybble_matrix_wide_arrays(matrix.handle(), &released), NYBBLE_INVALID_ARGUMENT);
}

}  // namespace
}  // namespace nybble::test::wide
