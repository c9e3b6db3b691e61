// No test here depends on how long anything takes.
#include <nlohmann/json.hpp>
#include <nybble/unstable.hpp>

#include <utility>

#include "cli/program.hpp"
#include "support/model_files.hpp"

namespace nybble::test {
namespace {

using nlohmann::json;

class Bench : public Program {
 protected:
  json measure(const std::string& options) const { return json::parse(output_of("bench --json " + options)); }
};

double number(const json& object, const char* key) { return object.at(key).get<double>(); }

TEST_F(Bench, TakesAFormatAndActivations) {
  const json document = measure("--device cpu --shape 300x512 --batch 8 --dtype f32 --format q4_k --activations int8");
  const json& result = document.at("results").at(0);
  EXPECT_EQ(document.at("format"), "q4_k");
  EXPECT_EQ(result.at("bytes"), 300 * (256 + 2 * 16 + 2 * 4));
  EXPECT_EQ(result.at("correct"), true);
  EXPECT_EQ(number(result, "error") > 1e-3, result.at("plan") != "portable (f32)");
}

TEST_F(Bench, TakesFp8OnAnyDevice) {
  const json result = measure("--shape 300x512 --batch 40 --batch-invariant --activations fp8").at("results").at(0);
  EXPECT_EQ(result.at("correct"), true);
  EXPECT_EQ(number(result, "error") > 1e-2, result.at("plan").get<std::string>().find("fp8") != std::string::npos);
}

using LargeBench = Bench;

TEST_F(LargeBench, TimesABlockOfExperts) {
  const json results = measure("--model qwen3-30b-a3b --batch 1").at("results");
  ASSERT_EQ(results.size(), 2);
  EXPECT_EQ(results.at(1).at("routing"), "skewed");
  EXPECT_EQ(results.at(0).at("correct"), true);
  EXPECT_EQ(results.at(0).at("bytes"), 8 * 3 * 2048 * 768 / 128 * (64 + 2));
}

TEST_F(Bench, TimesOpenCl) {
  const Result result = run("bench --json --device opencl --shape 300x256 --batch 3");
  if (contains(result.err, "cannot be used")) GTEST_SKIP() << result.err;
  const json cell = json::parse(result.out).at("results").at(0);
  EXPECT_EQ(cell.at("correct"), true);
  EXPECT_TRUE(contains(cell.at("plan").get<std::string>(), "gemm=0"));
  EXPECT_GT(number(cell, "read_microseconds"), 0);
}

TEST_F(Bench, ReportsConsistentFiguresForEachShapeAndBatch) {
  const json document = measure("--shape 300x256 --shape 1x1 --batch 1,17,1");
  EXPECT_EQ(document.at("device"), Device().info().name);
  EXPECT_EQ(document.at("dtype"), "bf16");
  json cells = json::array();
  for (const json& result : document.at("results")) {
    cells.push_back({result.at("n"), result.at("k"), result.at("batch"), result.at("launch"), result.at("bytes")});
    const double microseconds = number(result, "microseconds");
    const double operations = 2 * number(result, "batch") * number(result, "n") * number(result, "k");
    EXPECT_NEAR(number(result, "gigabytes_per_second") * microseconds * 1e3 / number(result, "bytes"), 1, 1e-9);
    EXPECT_NEAR(number(result, "teraflops") * microseconds * 1e6 / operations, 1, 1e-9);
    EXPECT_NEAR(number(result, "share_of_limit"), number(result, "read_microseconds") / microseconds, 1e-9);
    EXPECT_GT(number(result, "error"), 0);
    EXPECT_LE(number(result, "error"), 0x1p-8);
    EXPECT_GT(number(result, "first_call_microseconds"), 0);
    EXPECT_GT(number(result, "second_call_microseconds"), 0);
    EXPECT_EQ(result.at("may_be_cached"), true);
  }
  EXPECT_EQ(cells, json::parse(R"([[300, 256, 1, "chain", 39600], [300, 256, 17, "chain", 39600],
                                   [1, 1, 1, "chain", 3], [1, 1, 17, "chain", 3]])"));
}

TEST_F(Bench, CountsTheBytesOfEachFormat) {
  for (const auto& [options, bytes_per_row] :
       {std::pair{"--group-size 32", 144 + 18}, std::pair{"--group-size row --act-order", 144 + 2},
        std::pair{"--group-size 32 --zero-points --act-order", 144 + 18 + 5}}) {
    const json result = measure(std::string("--device cpu --shape 20x288 --batch 1 ") + options).at("results").at(0);
    EXPECT_EQ(result.at("bytes"), 20 * bytes_per_row) << options;
  }
}

TEST_F(Bench, ComputesInTheChosenType) {
  const auto error = [&](const std::string& dtype) {
    return number(measure("--device cpu --shape 256x64 --batch 4 --dtype " + dtype).at("results").at(0), "error");
  };
  EXPECT_NEAR(error("bf16"), 1.66e-3, 2e-4);
  EXPECT_NEAR(error("f16"), 1.66e-3 / 8, 2e-4 / 8);
  EXPECT_LE(error("f32"), 1e-4);
}

TEST_F(Bench, SaysWhatItDidAndWhere) {
  const std::string text = output_of("bench --device cpu --shape 32X64 --batch '1, 2' --group-size 32 --zero-points");
  EXPECT_TRUE(contains(text, "Device:   cpu ("));
  EXPECT_TRUE(contains(text, "one f16 scale per 32 weights, zero points"));
  EXPECT_EQ(words_of_line(text, "32x64 * ").at(2), "1");
  EXPECT_TRUE(contains(text, "may fit in the cache"));
}

TEST_F(Bench, FollowsAForcedPlan) {
  const std::string kernel = unstable::kernels(Device()).back();
  const json result = measure("--shape 64x128 --batch 1 --plan " + kernel).at("results").at(0);
  EXPECT_EQ(words_of_line(result.at("plan"), "").at(0), kernel);
}

TEST_F(Bench, MeasuresACheckpointOncePerKindOfLayer) {
  const TestLayer wide = random_layer({.n = 16, .k = 128});
  folder().write("model.gguf", gguf_file({q4_0_tensor("a.weight", wide), q4_0_tensor("b.weight", random_layer()),
                                          q4_0_tensor("c.weight", wide)}));
  const json document = measure("--device cpu --batch 2 model.gguf");
  json cells = json::array();
  for (const json& result : document.at("results")) {
    cells.push_back({result.at("layer"), result.at("format"), result.at("count"), result.at("bytes")});
  }
  EXPECT_EQ(cells, json::parse(R"([["a", "Q4_0", 2, 1152], ["b", "Q4_0", 1, 576]])"));
}

TEST_F(Bench, FailsOnAWrongResult) {
  const Result result = run_with_fault("bench --shape 2100x256 --batch 1", "one_percent_off");
  EXPECT_TRUE(failed_with(result, 1, "the result for 2100x256 at batch 1 is wrong"));
  EXPECT_TRUE(contains(result.out, " WRONG "));
}

TEST_F(Bench, ChecksWhatTheTimedCallsWrote) {
  const Result result = run_with_fault("bench --shape 64x64 --batch 1 --json", "idle_after_warm_up");
  EXPECT_TRUE(failed_with(result, 1, "its error is nan"));
  EXPECT_EQ(json::parse(result.out).at("results").at(0).at("correct"), false);
}

TEST_F(Bench, HoldsBatchInvariantCallsToTheirOwnBound) {
  const auto bound = [&](const std::string& option) {
    return number(measure("--shape 512x256 --batch 4 --no-cublas " + option).at("results").at(0), "error_bound");
  };
  EXPECT_NEAR(bound("--batch-invariant") / bound(""), 2 / 1.1, 1e-9);
}

TEST_F(Bench, TimesCublasOnTheSameProduct) {
  EXPECT_FALSE(measure("--shape 64x64 --batch 1 --no-cublas").at("results").at(0).contains("cublas_microseconds"));
  const json result = measure("--shape 320x512 --batch 24").at("results").at(0);
  if (!result.contains("cublas_microseconds")) GTEST_SKIP() << "this needs a GPU and cuBLAS";
  EXPECT_GT(number(result, "cublas_microseconds"), 0);
  EXPECT_LE(number(result, "cublas_error"), 0x1p-8);
}

TEST_F(LargeBench, TimesAModelsLayerAsAWhole) {
  const bool has_modes = Device().info().backend == Backend::cuda;
  const size_t modes = has_modes ? 3 : 1;
  const json document =
      measure(std::string("--model llama-1b --batch 1 --launch chain") + (has_modes ? ",spaced,serial" : ""));
  ASSERT_EQ(document.at("results").size(), 4 * modes);
  ASSERT_EQ(document.at("sums").size(), modes);
  for (const json& result : document.at("results")) EXPECT_GE(result.at("rotated_bytes"), 600'000'000);
  for (const json& sum : document.at("sums")) {
    EXPECT_EQ(sum.at("model"), "llama-1b");
    EXPECT_EQ(sum.at("bytes"), 60'817'408 / 128 * 66);
    EXPECT_NEAR(number(sum, "teraflops") * number(sum, "microseconds"), 2 * 60.817408, 1e-6);
  }
}

}  // namespace
}  // namespace nybble::test
