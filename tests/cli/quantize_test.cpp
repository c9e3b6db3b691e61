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

TestTensor stack_tensor(const std::string& name, int64_t experts, int64_t n, int64_t k) {
  return {name, "BF16", {experts, n, k}, random_tensor("", experts * n, k).bytes};
}

class Quantize : public Program {
 protected:
  Quantize() {
    write_model({matrix_tensor("layers.0.up", up), float_tensor("layers.0.up.bias", {21}, std::vector<float>(21, 3)),
                 random_tensor("layers.0.down", 16, 384), random_tensor("layers.0.odd", 8, 40),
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

  Names layers_in(const std::string& name) const {
    Names names;
    for (const Entry& entry : Checkpoint(folder().path() / name).entries()) {
      if (entry.kind == EntryKind::layer) names.insert(entry.name);
    }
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
  EXPECT_TRUE(harness::same_matrix(output.layer("layers.0.up"), quantize(up.view(), {32, DType::bf16, true})));
  const Entry embedding = output.find("embed_tokens");
  EXPECT_EQ(std::string(static_cast<const char*>(embedding.data), embedding.bytes), random_tensor("", 9, 128).bytes);

  const json config = json::parse(read_file(folder().path() / "out/config.json"));
  EXPECT_EQ(config.at("hidden_size"), 128);
  EXPECT_EQ(config.at("quantization_config").at("ignore").get<Names>(),
            (Names{"lm_head", R"(re:(?!(.*\.)?\d+\.))", "embed_tokens", "layers.0.gate", "layers.0.odd"}));
}

TEST_F(Quantize, GivesEveryLayerOneSizeOfGroup) {
  write_model({random_tensor("layers.0.up", 64, 256), random_tensor("layers.0.down", 64, 192)});
  EXPECT_TRUE(contains(run("quantize model --output out --group-size 128").err, "the groups are of 64"));
  EXPECT_EQ(Checkpoint(folder().path() / "out").find("layers.0.up").group_size, 64);
  const json groups =
      json::parse(read_file(folder().path() / "out/config.json"))["quantization_config"]["config_groups"];
  EXPECT_EQ(groups.size(), 1);
  EXPECT_EQ(groups.at("group_0").at("weights").at("group_size"), 64);
}

// No name here says what its tensor is.
TEST_F(Quantize, TellsLayersFromTheRestByPlaceAndShape) {
  const TestTensors projections{random_tensor("t.0.a.q", 64, 64),      random_tensor("t.0.m.s.in", 32, 64),
                                random_tensor("t.0.m.s.out", 64, 32),  random_tensor("t.1.m.e.0.in", 32, 64),
                                random_tensor("t.1.m.e.1.in", 32, 64), random_tensor("t.1.m.e.2.in", 32, 64)};
  TestTensors all{random_tensor("w", 100, 64),           random_tensor("p.0", 40, 64),
                  random_tensor("t.2.w", 100, 64),       random_tensor("t.0.m.c.w", 32, 64),
                  random_tensor("t.1.m.c", 3, 64),       random_tensor("t.0.a.b", 2, 64),
                  stack_tensor("t.0.m.e.x", 32, 64, 64), stack_tensor("t.0.m.e.y", 32, 64, 32)};
  all.insert(all.end(), projections.begin(), projections.end());
  write_model(all);
  const Result result = run("quantize model --output out");
  Names wanted;
  for (const TestTensor& tensor : projections) wanted.insert(tensor.name.substr(0, tensor.name.rfind('.')));
  EXPECT_EQ(layers_in("out"), wanted);
  EXPECT_TRUE(contains(result.out, "t.0.m.c.w (a router)"));
  EXPECT_TRUE(contains(result.out, "t.1.m.c (a router)"));
  EXPECT_TRUE(contains(result.err, "the experts stay as they are"));
}

TEST_F(Quantize, CutsStacksIntoExpertsWhicheverWayTheyLie) {
  folder().write("model/config.json", R"({"limit": Infinity, "text_config": {"model_type" : "qwen3_moe"}})");
  const HostArray gate_up = harness::gaussian(DType::bf16, 2 * 64, 96, 1);
  HostArray turned(DType::bf16, 2 * 96, 64);
  for (int64_t row = 0; row < 2 * 64; ++row) {
    for (int64_t input = 0; input < 96; ++input) turned.set(row / 64 * 96 + input, row % 64, gate_up.get(row, input));
  }
  const std::string experts = "layers.0.mlp.experts.";
  for (const bool inputs_first : {false, true}) {
    const HostArray& stored = inputs_first ? turned : gate_up;
    write_model(
        {{experts + "gate_up_proj", "BF16", {2, stored.rows() / 2, stored.columns()}, matrix_tensor("", stored).bytes},
         stack_tensor(experts + "down_proj", 2, inputs_first ? 32 : 96, inputs_first ? 96 : 32)});
    const std::string output = fmt::format("{}", inputs_first);
    EXPECT_TRUE(contains(run("quantize model --zero-points --output " + output).err, "there are no zero points"));
    EXPECT_EQ(layers_in(output).size(), 6);
    EXPECT_TRUE(harness::same_matrix(Checkpoint(folder().path() / output).layer(experts + "1.up_proj"),
                                     quantize(gate_up.view(), {32, DType::bf16}).slice_n(96, 128)));
  }
}

TEST_F(Quantize, KeepsTinyF16Weights) {
  HostArray tiny(DType::f16, 32, 32);
  for (int64_t i = 0; i < 32; ++i) tiny.set(i, i, 0x3p-24);
  TestTensor tensor = matrix_tensor("w", tiny);
  tensor.type = "F16";
  write_model({tensor});
  output_of("quantize model --output out");
  const HostArray weights(DType::f16, 32, 32);
  Checkpoint(folder().path() / "out").layer("w").dequantize(weights.view());
  EXPECT_EQ(weights.values(), tiny.values());
}

TEST_F(Quantize, CopiesAnAdapterWholeAndNoConfigWithoutItsWeights) {
  for (const char* name :
       {"adapter_config.json", "adapter_model.safetensors", "quantize_config.json", "templates/tools.jinja",
        "onnx/config.json", "onnx/model.onnx", "voices.pt", "mtp.safetensors", "model.safetensors.index.fp16.json"}) {
    folder().write(fmt::format("model/{}", name), "{}");
  }
  EXPECT_TRUE(contains(output_of("quantize model --output out"),
                       "Not copied: mtp.safetensors (it holds weights)\nNot copied: onnx"));
  EXPECT_EQ(names_in("out"), (Names{"adapter_config.json", "adapter_model.safetensors", "config.json",
                                    "model.safetensors", "templates", "tokenizer.json", "voices.pt"}));
  EXPECT_EQ(names_in("out/templates"), Names{"tools.jinja"});
  fs::remove(folder().path() / "model/mtp.safetensors");
  fs::rename(folder().path() / "model/model.safetensors", folder().path() / "model/adapter_model.safetensors");
  EXPECT_TRUE(failed_with(run("quantize model --output other"), 1, "are an adapter's"));
}

// A mount point cannot be replaced, and a shell inside a folder would be left in the old one.
TEST_F(Quantize, FillsAnEmptyFolderWithoutReplacingIt) {
  const fs::path output = folder().path() / "out";
  fs::create_directories(output / "lost+found");
  fs::permissions(output, fs::perms(02775));
  EXPECT_EQ(run("quantize ../model --output . && test -f config.json", "cd out;").status, 0);
  EXPECT_EQ(names_in("out"), (Names{"config.json", "lost+found", "model.safetensors", "tokenizer.json"}));
  EXPECT_EQ(fs::status(output).permissions(), fs::perms(02775));
  EXPECT_EQ(run("quantize model --output new", "umask 022;").status, 0);
  EXPECT_EQ(fs::status(folder().path() / "new").permissions(), fs::perms(0755));
}

TEST_F(Quantize, IgnoresWhatItIsTold) {
  EXPECT_TRUE(
      contains(output_of("quantize model/model.safetensors --output out --ignore down"), "layers.0.down (ignored)"));
  EXPECT_EQ(Checkpoint(folder().path() / "out").find("layers.0.down").kind, EntryKind::dense);
  EXPECT_TRUE(contains(run("quantize model --output other --ignore norm").err, "'norm', which is in no matrix's name"));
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
  fs::create_directory(folder().path() / "empty");
  EXPECT_EQ(run("quantize model --output empty").status, 1);
  EXPECT_TRUE(fs::remove(folder().path() / "empty"));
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
