#include <nlohmann/json.hpp>

#include <algorithm>

#include "cli/npy_file.hpp"
#include "cli/program.hpp"
#include "support/model_files.hpp"

namespace nybble::test {
namespace {

using nlohmann::json;
using Words = std::vector<std::string>;

bool is_plain_ascii(const std::string& text) {
  return std::ranges::all_of(text, [](char letter) { return letter == '\n' || (letter >= ' ' && letter <= '~'); });
}

class Inspect : public Program {
 protected:
  void write_mixed_model() const {
    const TestLayer layer = random_layer({.n = 16, .k = 64});
    folder().write("model.gguf", gguf_file({q4_0_tensor("down.weight", layer),
                                            float_tensor("norm.weight", {64}, std::vector<float>(64)),
                                            {"odd.weight", "31", {16, 64}, std::string(576, '\0')},
                                            q4_0_tensor("up.weight", layer)}));
  }
};

TEST_F(Inspect, ListsLayersAndWhatIsNotQuantized) {
  write_mixed_model();
  const std::string text = output_of("inspect model.gguf");
  EXPECT_EQ(words_of_line(text, "down"), (Words{"down", "Q4_0", "16x64", "32", "576", "B", "4.50"}));
  EXPECT_EQ(words_of_line(text, "norm"), (Words{"norm.weight", "F32", "64", "256", "B", "32.00", "not", "quantized"}));
  EXPECT_EQ(words_of_line(text, "2 quantized"), (Words{"2", "quantized", "layers", "Q4_0", "1.15", "kB", "4.50"}));
  EXPECT_TRUE(contains(text, "unsupported: "));
}

TEST_F(Inspect, PrintsJson) {
  write_mixed_model();
  const json document = json::parse(output_of("inspect model.gguf --json"));
  const json& entries = document.at("entries");
  ASSERT_EQ(entries.size(), 4);
  EXPECT_EQ(entries[0], json::parse(R"({"name": "down", "kind": "layer", "format": "Q4_0", "shape": [16, 64],
                                        "bytes": 576, "bits_per_weight": 4.5, "group_size": 32, "has_bias": false})"));
  EXPECT_EQ(entries[1].at("kind"), "dense");
  EXPECT_EQ(entries[2].at("kind"), "unsupported");
  EXPECT_TRUE(contains(entries[2].at("problem").get<std::string>(), "31"));
  EXPECT_EQ(document.at("totals").at(0),
            json::parse(R"({"kind": "layer", "format": "Q4_0", "count": 2, "bytes": 1152, "bits_per_weight": 4.5})"));
}

TEST_F(Inspect, GivesNoBitsPerWeightWhereTheShapeIsUnknown) {
  folder().write("model.safetensors", safetensors_file({{"up.weight", "U8", {32, 1}, std::string(32, '\0')},
                                                        float_tensor("up.weight.absmax", {1}, {1}),
                                                        {"up.weight.quant_state.bitsandbytes__nf4", "U8", {2}, "{}"}}));
  const json entry = json::parse(output_of("inspect model.safetensors --json")).at("entries").at(0);
  EXPECT_EQ(entry.at("kind"), "unsupported");
  EXPECT_EQ(entry.at("shape"), nullptr);
  EXPECT_EQ(entry.at("bits_per_weight"), nullptr);
}

TEST_F(Inspect, EveryCommandShowsALayersWarning) {
  const TestLayer layer = random_layer();
  folder().write("model.safetensors", safetensors_file(gptq_tensors("up", layer, GptqWriter::v2)));
  folder().write("config.json", gptq_config(layer));
  folder().write("x.npy", npy_file(harness::HostArray(DType::f32, 1, layer.k)));
  for (const char* arguments :
       {"inspect .", "inspect . --json", "check . --device cpu", "bench . --batch 1 --device cpu",
        "matmul . --layer up --input x.npy --output y.npy --device cpu"}) {
    const Result result = run(arguments);
    EXPECT_EQ(result.status, 0) << arguments;
    EXPECT_TRUE(contains(result.out + result.err, "labelled GPTQ v1")) << arguments;
  }
}

TEST_F(Inspect, EveryCommandNamesAnUnknownKeyOnce) {
  const TestTensors tensors = gptq_tensors("up", random_layer()) + gptq_tensors("down", random_layer({.n = 8}));
  folder().write("model.safetensors", safetensors_file(tensors));
  folder().write("quantize_config.json", R"({"quant_method": "gptq", "shuffled\u001b": 3})");
  folder().write("x.npy", npy_file(harness::HostArray(DType::f32, 1, 64)));
  for (const char* arguments :
       {"inspect .", "inspect . --json", "check . --device cpu", "bench . --batch 1 --device cpu",
        "matmul . --layer up --input x.npy --output y.npy --device cpu"}) {
    const Result result = run(arguments);
    const std::string text = result.out + result.err;
    EXPECT_EQ(result.status, 0) << arguments;
    EXPECT_TRUE(contains(text, "shuffled")) << arguments;
    EXPECT_EQ(text.find("shuffled"), text.rfind("shuffled")) << arguments;
    EXPECT_TRUE(is_plain_ascii(text)) << arguments;
  }
}

TEST_F(Inspect, ShowsTheWriterAndWhyItIsRefused) {
  folder().write("model.safetensors", safetensors_file(gptq_tensors("up", random_layer())));
  EXPECT_TRUE(contains(output_of("inspect ."), "\nwriter: not named\n"));
  EXPECT_EQ(json::parse(output_of("inspect . --json")).at("writer"), nullptr);

  folder().write("config.json", gptq_config(random_layer()));
  EXPECT_TRUE(contains(output_of("inspect ."), "\nwriter: GPTQModel\n"));
  const json known = json::parse(output_of("inspect . --json"));
  EXPECT_EQ(known.at("writer"), "GPTQModel");
  EXPECT_EQ(known.at("problem"), nullptr);
  EXPECT_EQ(known.at("warnings"), json::array());

  folder().write("config.json", R"({"quantization_config": {"quant_method": "newq"}})");
  EXPECT_TRUE(contains(output_of("inspect ."), "\nwriter: newq\nproblem: the config's quant_method is 'newq'"));
  const json unknown = json::parse(output_of("inspect . --json"));
  EXPECT_TRUE(contains(unknown.at("problem").get<std::string>(), "newq"));
  EXPECT_EQ(unknown.at("entries").at(0).at("kind"), "unsupported");
}

TEST_F(Inspect, SaysWhenThereAreNoTensors) {
  folder().write("empty.gguf", gguf_file({}));
  EXPECT_EQ(output_of("inspect empty.gguf"), "empty.gguf holds no tensors.\n");
  EXPECT_EQ(json::parse(output_of("inspect empty.gguf --json")).at("entries"), json::array());
}

TEST_F(Inspect, KeepsOrdinaryNamesAsTheyAre) {
  folder().write("model.gguf", gguf_file({q4_0_tensor("größe\"{}%s.weight", random_layer())}));
  EXPECT_TRUE(contains(output_of("inspect model.gguf"), "\ngröße\"{}%s "));
}

TEST_F(Inspect, NamesFromAFileStayText) {
  // An escape sequence, a line break, the one-character form of "ESC [", and a byte that is not UTF-8.
  const std::string name = "a\033[2J\n\xc2\x9bz\xff";
  folder().write("model.gguf", gguf_file({q4_0_tensor(name + ".weight", random_layer()),
                                          {name + "2.weight", "31", {16, 64}, std::string(576, '\0')}}));
  const std::string escaped = R"(a\x1b[2J\n\x9bz\xff)";
  EXPECT_TRUE(contains(output_of("inspect model.gguf"), escaped));
  EXPECT_EQ(json::parse(output_of("inspect model.gguf --json")).at("entries").at(0).at("name"),
            "a\033[2J\n\xc2\x9bz\xef\xbf\xbd");
  EXPECT_TRUE(failed_with(run("inspect '" + name + "'"), 1, escaped));

  for (const char* arguments : {"inspect model.gguf", "inspect model.gguf --json", "check model.gguf --device cpu",
                                "bench model.gguf --batch 1 --device cpu --json"}) {
    const Result result = run(arguments);
    EXPECT_EQ(result.status, 0) << arguments;
    EXPECT_TRUE(is_plain_ascii(result.out + result.err)) << arguments;
  }
}

}  // namespace
}  // namespace nybble::test
