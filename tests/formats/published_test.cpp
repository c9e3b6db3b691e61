// Files from outside the project, in the folder that NYBBLE_TEST_DATA names. docs/testing.md lists them.
#include <nybble/unstable.hpp>

#include <cstring>

#include "core/arithmetic.hpp"
#include "formats/fixture.hpp"
#include "formats/safetensors.hpp"
#include "harness/checks.hpp"
#include "harness/device_array.hpp"

namespace nybble::test {
namespace {

using namespace harness;

class Published : public FilesTest {
 protected:
  void SetUp() override {
    const char* folder_name = std::getenv("NYBBLE_TEST_DATA");
    if (folder_name == nullptr || *folder_name == '\0') GTEST_SKIP() << "NYBBLE_TEST_DATA is not set";
    data = folder_name;
  }

  std::filesystem::path data;
};

template <class Check>
void on_every_kernel(const QuantizedMatrix& matrix, const Check& check) {
  for (const DeviceInfo& info : devices()) {
    if (!info.problem.empty()) continue;
    const Device device(info.name);
    const PackedMatrix packed = pack(matrix, device);
    for (const std::string& kernel : unstable::kernels(packed.device())) {
      SCOPED_TRACE(info.name + " " + kernel);
      check(unstable::force(packed, kernel));
    }
  }
}

// The values of a version 1 .npy file of f32.
std::vector<float> read_npy(const std::filesystem::path& path) {
  const std::string bytes = read_file(path);
  const size_t start = 10 + impl::load_unaligned<uint16_t>(&bytes.at(8));
  std::vector<float> values((bytes.size() - start) / sizeof(float));
  std::memcpy(values.data(), &bytes.at(start), values.size() * sizeof(float));
  return values;
}

class Slice : public Published, public testing::WithParamInterface<std::string> {};
INSTANTIATE_TEST_SUITE_P(, Slice, testing::Values("q4_0", "q4_k", "iq4_xs", "gptq", "awq", "nf4"),
                         [](const auto& test) { return test.param; });

TEST_P(Slice, HasItsStoredWeightsAndMultiplies) {
  const std::string stem = data / "slices" / GetParam();
  const QuantizedMatrix matrix = Checkpoint(std::filesystem::exists(stem) ? stem : stem + ".gguf").layer("layer");
  ASSERT_TRUE(weights_of(matrix) == read_npy(stem + ".weights.npy"));

  on_every_kernel(matrix, [&](const PackedMatrix& packed) {
    const Verdict lossless = check_lossless(matrix, packed);
    EXPECT_EQ(lossless.outcome, Outcome::passed) << lossless.detail;
    for (const DType type : {DType::f16, DType::bf16, DType::f32}) {
      for (const int64_t m : {1, 8, 16, 33}) {
        const Verdict accurate = check_accuracy(matrix, packed, {m, type, type});
        EXPECT_EQ(accurate.outcome, Outcome::passed) << name_of(type) << ", m = " << m << ": " << accurate.detail;
      }
    }
  });
}

// A matrix, inputs, and what the group-32 CUDA GEMV made of them.
class GemvFile {
 public:
  explicit GemvFile(const std::filesystem::path& path)
      : file_(std::make_shared<impl::formats::MappedFile>(path)), tensors_(impl::formats::read_safetensors(file_)) {}

  bool has(const char* name) const { return tensors_.contains(name); }

  HostArray halves(const char* name) const {
    const auto& tensor = tensors_.at(name);
    HostArray array(DType::f16, tensor.shape.at(0), tensor.shape.at(1));
    std::memcpy(array.bytes().data(), tensor.data, array.bytes().size());
    return array;
  }

  float metadata(const std::string& key) const {
    const std::string before = '"' + key + "\":\"";
    return std::stof(std::string(file_->text().substr(file_->text().find(before) + before.size(), 32)));
  }

  QuantizedMatrix matrix() const {
    const auto& codes = tensors_.at("codes");
    const int64_t n = codes.shape.at(0);
    const int64_t k = 2 * codes.shape.at(1);
    const int64_t groups = k / 32;
    // The file's zero points run on from row to row; ours start each row on a new byte.
    std::vector<uint8_t> zeros(n * impl::nibble_bytes(groups));
    for (int64_t i = 0; has("zeros") && i < n * groups; ++i) {
      const int zero = impl::get_nibble(tensors_.at("zeros").data, i);
      impl::set_nibble(&zeros[i / groups * impl::nibble_bytes(groups)], i % groups, zero);
    }
    return QuantizedMatrix({.n = n,
                            .k = k,
                            .group_size = 32,
                            .signed_codes = metadata("signed") != 0,
                            .codes = codes.data,
                            .scales = tensors_.at("scales").data,
                            .zeros = has("zeros") ? zeros.data() : nullptr});
  }

 private:
  std::shared_ptr<const impl::formats::MappedFile> file_;
  impl::formats::Tensors tensors_;
};

TEST_F(Published, GemvFilesGiveTheirStoredOutputs) {
  // Each of two right f16 results lies within about 2.3e-4 of the exact one.
  constexpr double tolerance = 5e-4;
  int files = 0;
  for (const auto& entry : std::filesystem::directory_iterator(data / "gemv")) {
    SCOPED_TRACE(entry.path());
    const GemvFile file(entry.path());
    on_every_kernel(file.matrix(), [&](const PackedMatrix& packed) {
      MatmulOptions options{.alpha = file.metadata("alpha"), .beta = file.metadata("beta")};
      std::optional<DeviceArray> c;
      if (file.has("c")) options.c = c.emplace(packed.device(), file.halves("c")).view();
      EXPECT_LE(relative_error(multiply(file.halves("x"), packed, DType::f16, options), file.halves("y")), tolerance);
    });
    ++files;
  }
  EXPECT_GT(files, 0);
}

TEST_F(Published, SixBitSliceHasItsStoredWeights) {
  EXPECT_TRUE(tensor_values(Checkpoint(data / "slices/q6_k.gguf"), "layer", 256, 256) ==
              read_npy(data / "slices/q6_k.weights.npy"));
  EXPECT_TRUE(weights_of(Checkpoint(data / "slices/q6_k.gguf").layer("layer")) ==
              read_npy(data / "slices/q6_k.weights.npy"));
}

// Both layers have zero points, so that they can be read only if the config is understood.
TEST_F(Published, ConfigsAreUnderstood) {
  const TestLayer whole_row = random_layer({.k = 192, .group_size = 192, .zero_points = true});
  const std::string wizard = read_file(data / "configs/wizard-vicuna-30b-gptq.quantize_config.json");
  EXPECT_TRUE(holds(model(gptq_tensors("a", whole_row), wizard, "quantize_config.json"), "a", whole_row));

  const TestLayer short_group = random_layer({.k = 192, .group_size = 128, .zero_points = true});
  TestTensors tensors = gptq_tensors("a", short_group);
  tensors.pop_back();
  EXPECT_TRUE(holds(model(tensors, read_file(data / "configs/qwen-7b-chat-int4.config.json")), "a", short_group));
}

// It says `symmetric`, and that 48 inputs make groups of 32 and not of 24.
TEST_F(Published, NestedCompressedTensorsConfigIsUnderstood) {
  const TestLayer layer = random_layer({.k = 48});
  EXPECT_TRUE(
      holds(model(compressed_tensors("a", layer), read_file(data / "configs/kimi-k2.5.config.json")), "a", layer));
}

TEST_F(Published, ConfigsHaveOnlyKnownKeys) {
  const TestTensors tensors = gptq_tensors("a", random_layer());
  const std::string wizard = read_file(data / "configs/wizard-vicuna-30b-gptq.quantize_config.json");
  EXPECT_TRUE(is_by(model(tensors, wizard, "quantize_config.json"), ""));
  EXPECT_TRUE(is_by(model(tensors, read_file(data / "configs/qwen-7b-chat-int4.config.json")), "GPTQ"));
  EXPECT_TRUE(is_by(model({}, read_file(data / "configs/kimi-k2.5.config.json")), "compressed-tensors"));
  EXPECT_TRUE(is_by(Checkpoint(data / "slices/awq"), "AWQ"));
  EXPECT_TRUE(is_by(Checkpoint(data / "slices/nf4"), "bitsandbytes"));
  EXPECT_TRUE(is_by(Checkpoint(data / "containers/ggml-vocab-llama-spm.gguf"), "GGUF"));
}

TEST_F(Published, IndexJoinsALayerThatSpansShards) {
  const std::string name = "transformer.h.26.mlp.w2";
  const auto index_path =
      folder.write("model.safetensors.index.json", read_file(data / "configs/qwen-7b-chat-int4.index.json"));
  const auto index = impl::formats::read_shard_index(impl::formats::MappedFile(index_path));
  const TestLayer layer = random_layer({.act_order = true});
  const TestTensor bias = float_tensor(name + ".bias", {layer.n}, std::vector<float>(layer.n));
  std::map<std::string, TestTensors> shards;
  for (const TestTensor& tensor : gptq_tensors(name, layer) + TestTensors{bias}) {
    shards[index.at(tensor.name)].push_back(tensor);
  }
  ASSERT_EQ(shards.size(), 2U);
  for (const auto& [shard, tensors] : shards) folder.write(shard, safetensors_file(tensors));
  EXPECT_TRUE(holds(Checkpoint(folder.path()), name, layer));
}

TEST_F(Published, VocabularyOpensWithNoEntries) {
  EXPECT_TRUE(Checkpoint(data / "containers/ggml-vocab-llama-spm.gguf").entries().empty());
}

}  // namespace
}  // namespace nybble::test
