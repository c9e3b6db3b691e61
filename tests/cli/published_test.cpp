// Slices of published checkpoints, each with its producer's own f32 weights, on the default device.
#include <fmt/core.h>
#include <nlohmann/json.hpp>
#include <nybble/checkpoint.hpp>
#include <nybble/unstable.hpp>

#include <cstdlib>

#include "cli/npy_file.hpp"
#include "cli/program.hpp"
#include "harness/accuracy.hpp"
#include "harness/random.hpp"

namespace nybble::test {
namespace {

using harness::HostArray;

class PublishedSlice : public Program, public testing::WithParamInterface<const char*> {
 protected:
  void SetUp() override {
    const char* data = std::getenv("NYBBLE_TEST_DATA");  // NOLINT(concurrency-mt-unsafe)
    if (data == nullptr || *data == '\0') GTEST_SKIP() << "NYBBLE_TEST_DATA is not set";
    path_ = std::filesystem::absolute(data) / "slices" / GetParam();
  }

  std::filesystem::path path() const { return path_; }

 private:
  std::filesystem::path path_;
};

TEST_P(PublishedSlice, Multiplies) {
  constexpr int64_t m = 16;
  const std::vector<int64_t> shape = Checkpoint(path()).find("layer").shape;
  const HostArray weights = load_npy(path().replace_extension(".weights.npy"), DType::f32, shape[0], shape[1]);
  for (const DType dtype : {DType::f16, DType::bf16, DType::f32}) {
    const HostArray x = harness::gaussian(dtype, m, shape[1], 1);
    folder().write("x.npy", npy_file(HostArray(DType::f32, x.view())));
    output_of(fmt::format("matmul '{}' --layer layer --input x.npy --output y.npy --dtype {}", path().string(),
                          harness::name_of(dtype)));
    const HostArray y = load_npy(folder().path() / "y.npy", dtype == DType::f16 ? dtype : DType::f32, m, shape[0]);
    const harness::Accuracy accuracy =
        harness::measure_accuracy(y, dense_product(x, weights.values(), shape[0]), {m, dtype, dtype},
                                  harness::may_round_table(Checkpoint(path()).layer("layer"), dtype));
    EXPECT_LE(accuracy.error, accuracy.bound) << harness::name_of(dtype);
  }
}

TEST_P(PublishedSlice, IsTimedOnTheBestKernel) {
  // Before sm_80 the plain kernel is the only one.
  const Device device;
  const bool has_tuned_kernel = device.info().backend == Backend::cuda && unstable::kernels(device).size() > 1;
  const bool rounds_table = harness::may_round_table(Checkpoint(path()).layer("layer"), DType::bf16);
  const auto document =
      nlohmann::json::parse(output_of(fmt::format("bench '{}' --batch 1,16 --json", path().string())));
  ASSERT_EQ(document.at("results").size(), 2);
  for (const nlohmann::json& result : document.at("results")) {
    EXPECT_LE(result.at("error").get<double>(), rounds_table ? result.at("error_bound").get<double>() : 2e-3);
    EXPECT_FALSE(has_tuned_kernel && result.at("plan").get<std::string>().starts_with("fallback"));
  }
}

INSTANTIATE_TEST_SUITE_P(Program, PublishedSlice,
                         testing::Values("q4_0.gguf", "gptq", "awq", "q4_k.gguf", "q6_k.gguf", "iq4_xs.gguf", "nf4"),
                         [](const auto& info) { return std::filesystem::path(info.param).stem().string(); });

}  // namespace
}  // namespace nybble::test
