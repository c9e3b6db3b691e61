#include <fmt/core.h>
#include <nlohmann/json.hpp>
#include <nybble/checkpoint.hpp>

#include <csignal>
#include <set>

#include "cli/program.hpp"
#include "harness/checks.hpp"
#include "harness/random.hpp"
#include "support/model_files.hpp"

namespace nybble::test {
namespace {

namespace fs = std::filesystem;
using harness::HostArray;
using nlohmann::json;
using Names = std::set<std::string>;

TestTensor matrix_tensor(const std::string& stem, const HostArray& values) {
  const auto bytes = values.bytes();
  return {stem + ".weight",
          "BF16",
          {values.rows(), values.columns()},
          {reinterpret_cast<const char*>(bytes.data()), bytes.size()}};
}

TestTensor random_tensor(const std::string& stem, int64_t n, int64_t k) {
  return matrix_tensor(stem, harness::gaussian(DType::bf16, n, k, n));
}

class Quantize : public Program {
 protected:
  Quantize() {
    write_model({matrix_tensor("layers.0.up", up), float_tensor("layers.0.up.bias", {21}, std::vector<float>(21, 3)),
                 random_tensor("layers.0.down", 8, 96), random_tensor("layers.0.odd", 8, 40),
                 random_tensor("embed_tokens", 9, 128), random_tensor("layers.0.gate", 4, 128),
                 float_tensor("norm.weight", {2}, {1, 2})});
    folder().write("model/config.json", "\xef\xbb\xbf{\"hidden_size\": 128}\r\n");
    folder().write("model/tokenizer.json", "words");
    folder().write("model/pytorch_model.bin", "weights");
  }

  void write_model(const TestTensors& tensors) const {
    folder().write("model/model.safetensors", safetensors_file(tensors));
  }

  Names names_in(const std::string& name) const {
    Names names;
    for (const auto& entry : fs::directory_iterator(folder().path() / name)) names.insert(entry.path().filename());
    return names;
  }

  const HostArray up = harness::gaussian(DType::bf16, 21, 256, 1);
};

TEST_F(Quantize, WritesWhatTheLibraryQuantizesAndReportsItsError) {
  for (const int64_t group : {32, 64, 128}) {
    for (const bool zero_points : {false, true}) {
      const std::string output = fmt::format("{}-{}", group, zero_points);
      const std::string report = output_of(fmt::format("quantize model --output {} --group-size {} {}", output, group,
                                                       zero_points ? "--zero-points" : ""));
      const QuantizedMatrix written = Checkpoint(folder().path() / output).layer("layers.0.up");
      EXPECT_TRUE(harness::same_matrix(written, quantize(up.view(), {group, DType::bf16, zero_points}))) << output;

      const HostArray weights(DType::f32, 21, 256);
      written.dequantize(weights.view());
      EXPECT_NEAR(std::stod(words_of_line(report, "layers.0.up").at(3)), 100 * harness::relative_error(weights, up),
                  0.006);
    }
  }
}

TEST_F(Quantize, KeepsTheRestOfTheModelAndLeavesItsInputAlone) {
  const std::string before = read_file(folder().path() / "model/model.safetensors");
  const std::string report = output_of("quantize model --output out/");
  EXPECT_EQ(read_file(folder().path() / "model/model.safetensors"), before);
  EXPECT_EQ(names_in("model").size(), 4);
  EXPECT_EQ(names_in("out"), (Names{"config.json", "model.safetensors", "tokenizer.json"}));
  EXPECT_TRUE(contains(report, "layers.0.odd (K is no multiple of 32)"));

  const Checkpoint output(folder().path() / "out");
  EXPECT_EQ(output.bias("layers.0.up"), std::vector<float>(21, 3));
  EXPECT_EQ(output.find("layers.0.down").group_size, 32);
  const Entry embedding = output.find("embed_tokens");
  EXPECT_EQ(std::string(static_cast<const char*>(embedding.data), embedding.bytes), random_tensor("", 9, 128).bytes);

  const json config = json::parse(read_file(folder().path() / "out/config.json"));
  EXPECT_EQ(config.at("hidden_size"), 128);
  EXPECT_EQ(config.at("quantization_config").at("ignore").get<Names>(),
            (Names{"lm_head", "embed_tokens", "layers.0.gate", "layers.0.odd"}));
  EXPECT_EQ(config.at(json::json_pointer("/quantization_config/config_groups/group_1/targets/0")), "layers.0.down");
}

TEST_F(Quantize, IgnoresWhatItIsTold) {
  EXPECT_TRUE(
      contains(output_of("quantize model/model.safetensors --output out --ignore down"), "layers.0.down (ignored)"));
  EXPECT_EQ(Checkpoint(folder().path() / "out").find("layers.0.down").kind, EntryKind::dense);
}

TEST_F(Quantize, RefusesAndLeavesNothing) {
  EXPECT_TRUE(failed_with(run("quantize model --output out --group-size 48"), 2, "48"));
  EXPECT_TRUE(failed_with(run("quantize model --output out --ignore dwon"), 2, "dwon"));
  EXPECT_TRUE(failed_with(run("quantize model --output model"), 2, "within the model"));
  EXPECT_TRUE(failed_with(run("quantize model --output model/4bit"), 2, "within the model"));
  EXPECT_TRUE(failed_with(run("quantize model/model.safetensors --output model"), 1, "already exists"));
  EXPECT_TRUE(failed_with(run("quantize model --output no/out"), 1, "cannot write no/out"));

  HostArray broken = up;
  broken.set(20, 5, INFINITY);
  write_model({matrix_tensor("a", up), matrix_tensor("b", broken)});
  EXPECT_TRUE(failed_with(run("quantize model --output out"), 1, "cannot quantize b: weight [20, 5] is inf"));
  write_model({matrix_tensor("a", up), float_tensor("a.bias", {256}, std::vector<float>(256))});
  EXPECT_TRUE(failed_with(run("quantize model --output out"), 1, "inputs first"));
  write_model(awq_tensors("a", random_layer()));
  EXPECT_TRUE(failed_with(run("quantize model --output out"), 1, "already quantized, as AWQ"));
  EXPECT_EQ(names_in("."), Names{"model"});
}

TEST_F(Quantize, RefusesGgufsWiderTypes) {
  for (const auto& [type, bytes] :
       {std::pair("Q5_0", 176), {"Q5_1", 192}, {"Q5_K", 176}, {"Q6_K", 210}, {"Q8_0", 272}}) {
    folder().write("wide.gguf",
                   gguf_file({matrix_tensor("a", up), {"b.weight", type, {1, 256}, std::string(bytes, 0)}}));
    EXPECT_TRUE(failed_with(run("quantize wide.gguf --output out"), 1, fmt::format("already quantized, as {}", type)));
  }
  EXPECT_EQ(names_in("."), (Names{"model", "wide.gguf"}));
}

// The signal is sent once the partial output exists. The model is 8 GB of holes, far more than can be done by then.
TEST_F(Quantize, LeavesNothingWhenInterrupted) {
  constexpr uint64_t layers = 4096;
  constexpr uint64_t layer_bytes = 2 << 20;
  json header;
  for (uint64_t i = 0; i < layers; ++i) {
    header[fmt::format("{}.weight", i)] = {
        {"dtype", "BF16"}, {"shape", {1024, 1024}}, {"data_offsets", {i * layer_bytes, (i + 1) * layer_bytes}}};
  }
  const fs::path model =
      folder().write("model/model.safetensors", bytes_of<uint64_t>(header.dump().size()) + header.dump());
  fs::resize_file(model, fs::file_size(model) + layers * layer_bytes);

  const Result result =
      run("quantize model --output out & while kill -0 $! && [ $(ls -A | wc -l) = 1 ]; do sleep 0.01; done; kill $!; "
          "wait $! 2>&-",
          ":;");
  EXPECT_EQ(result.status, 128 + SIGTERM);
  EXPECT_EQ(names_in("."), Names{"model"});
}

}  // namespace
}  // namespace nybble::test
