#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "cli/npy_file.hpp"
#include "cli/program.hpp"
#include "harness/accuracy.hpp"
#include "harness/random.hpp"
#include "support/model_files.hpp"

namespace nybble::test {
namespace {

namespace fs = std::filesystem;
using harness::gaussian;
using harness::HostArray;

constexpr int64_t n = 64;
constexpr int64_t k = 256;

// The folder holds a GPTQ model, whose layer "proj" has act-order, zero points and a bias.
class Matmul : public Program {
 protected:
  Matmul() {
    for (int64_t i = 0; i < n; ++i) bias_.push_back(static_cast<float>(i - 20) / 8);
    const TestTensors others{float_tensor("proj.bias", {n}, bias_, DType::f16),
                             float_tensor("norm.weight", {n}, bias_)};
    folder().write("model/model.safetensors", safetensors_file(gptq_tensors("proj", layer_) + others));
    folder().write("model/config.json", gptq_config(layer_));
  }

  // On the CPU unless the options say otherwise, since a GPU takes long to start.
  Result multiply(const std::string& input, const std::string& options = "--device cpu") const {
    folder().write("x.npy", input);
    return run("matmul model --layer proj --input x.npy --output y.npy " + options);
  }

  HostArray product(const std::string& input, DType dtype, int64_t rows, const std::string& shape = "",
                    const std::string& options = "--device cpu") const {
    const Result result = multiply(input, options);
    EXPECT_EQ(result.status, 0);
    EXPECT_EQ(result.err, "");
    return load_npy(output(), dtype, rows, n, shape);
  }

  HostArray exact(const HostArray& x) const {
    const std::vector<float> weights = layer_.weights();
    HostArray y = dense_product(x, {weights.begin(), weights.end()}, n);
    for (int64_t i = 0; i < y.rows() * n; ++i) y.set(i / n, i % n, y.get(i / n, i % n) + bias_[i % n]);
    return y;
  }

  fs::path output() const { return folder().path() / "y.npy"; }
  int64_t files_in_folder() const { return std::distance(fs::directory_iterator(folder().path()), {}); }

 private:
  TestLayer layer_ = random_layer({.n = n, .k = k, .group_size = 64, .zero_points = true, .act_order = true});
  std::vector<float> bias_;
};

TEST_F(Matmul, ComputesInTheRightTypeOnTheDefaultDevice) {
  struct Case {
    DType input;
    const char* options;
    DType computed;
    DType saved;
  };
  for (const Case& test :
       {Case{DType::f32, "", DType::f32, DType::f32}, Case{DType::f16, "", DType::f16, DType::f16},
        Case{DType::f64, "", DType::f32, DType::f32}, Case{DType::f16, "--dtype f32", DType::f32, DType::f32},
        Case{DType::f64, "--dtype f16", DType::f16, DType::f16},
        Case{DType::f32, "--dtype bf16", DType::bf16, DType::f32}}) {
    SCOPED_TRACE(std::string(harness::name_of(test.input)) + " " + test.options);
    constexpr int64_t m = 16;
    const HostArray x = gaussian(test.input, m, k, 1);
    const HostArray y = product(npy_file(x), test.saved, m, "", test.options);
    const harness::Accuracy accuracy =
        harness::measure_accuracy(y, exact(HostArray(test.computed, x.view())), {m, test.computed, test.computed});
    EXPECT_LE(accuracy.error, accuracy.bound);
    EXPECT_EQ(HostArray(test.computed, y.view()).values(), y.values());
  }
}

TEST_F(Matmul, KeepsTheLeadingDimensions) {
  const HostArray x = gaussian(DType::f32, 6, k, 1);
  const HostArray y = product(npy_file(x), DType::f32, 6);
  EXPECT_EQ(product(npy_file(npy_header("<f4", "(2, 1, 3, 256)"), data_of(x)), DType::f32, 6, "(2, 1, 3, 64)"), y);

  const std::vector<int64_t> first{0};
  EXPECT_EQ(product(npy_file(npy_header("<f4", "(256,)"), data_of(x.select_rows(first))), DType::f32, 1, "(64,)"),
            y.select_rows(first));
  EXPECT_EQ(product(npy_file(npy_header("<f2", "(0, 256)"), ""), DType::f16, 0).rows(), 0);
  EXPECT_EQ(product(npy_file(npy_header("<f8", "(3, 0, 256)", true), ""), DType::f32, 0, "(3, 0, 64)").rows(), 0);
}

TEST_F(Matmul, ReadsEveryFormOfAFileAlike) {
  const HostArray x = gaussian(DType::f32, 6, k, 1);
  const HostArray y = product(npy_file(x), DType::f32, 6);
  for (const int version : {2, 3}) {
    EXPECT_EQ(product(npy_file(npy_header("<f4", "(6, 256)"), data_of(x), version), DType::f32, 6), y);
  }
  EXPECT_EQ(
      product(npy_file(R"({"shape":( 6 ,256, ),"fortran_order":False,"descr":"<f4"})", data_of(x)), DType::f32, 6), y);

  std::string swapped = data_of(HostArray(DType::f64, x.view()));
  for (auto value = swapped.begin(); value != swapped.end(); value += 8) std::reverse(value, value + 8);
  EXPECT_EQ(product(npy_file(npy_header(">f8", "(6, 256)"), swapped), DType::f32, 6), y);

  HostArray fortran(DType::f32, k, 6);
  for (int64_t row = 0; row < 6; ++row) {
    for (int64_t input = 0; input < k; ++input) fortran.set(input, row % 3 * 2 + row / 3, x.get(row, input));
  }
  EXPECT_EQ(product(npy_file(npy_header("<f4", "(2, 3, 256)", true), data_of(fortran)), DType::f32, 6, "(2, 3, 64)"),
            y);
}

TEST_F(Matmul, RefusesABadInputAndKeepsTheEarlierOutput) {
  const std::string row(k * 4, '\0');
  const auto with_shape = [&](const std::string& shape) { return npy_file(npy_header("<f4", shape), row); };
  std::string deep = "(";
  for (int i = 0; i < 64; ++i) deep += "1, ";
  const std::vector<std::pair<std::string, const char*>> inputs{
      {"", "not an .npy file"},
      {"1.0,2.0,3.0\n", "not an .npy file"},
      {"PK\3\4 and so on", "such as an .npz"},
      {with_shape("(256,)").substr(0, 40), "cut short"},
      {npy_file(npy_header("<f4", "(256,)"), row, 4), "version 4"},
      {npy_file(std::string(70000, ' '), row, 2), "the limit is 65535"},
      {npy_file("{'descr': '<f4', 'shape': (256,)}", row), "no 'fortran_order'"},
      {npy_file("{'descr': [('a', '<f4')]}", row), "holds records"},
      {npy_file(npy_header("<i4", "(256,)"), row), "type '<i4'; save them as float16, float32 or float64"},
      {npy_file(npy_header("\033[2J", "(256,)"), row), R"(type '\x1b[2J')"},
      {with_shape("(2, 256)"), "needs 2048 bytes of values, but the file has 1024"},
      {with_shape("(128,)"), "needs 512 bytes of values, but the file has 1024"},
      {with_shape("(-1, 256)"), "not a tuple of sizes"},
      {with_shape("(1 256)"), "not a tuple of sizes"},
      {with_shape("(4294967296, 4294967296, 256)"), "more than 2^40 values"},
      {with_shape("(0, 99999999999999999999, 256)"), "more than 2^40 values"},
      {with_shape(deep + "256)"), "more than 64 dimensions"},
      {with_shape("(256, 1)"), "shape 256x1, but proj is 64x256"},
      {npy_file(npy_header("<f4", "()"), row.substr(0, 4)), "shape scalar"},
  };
  folder().write("y.npy", "earlier");
  for (const auto& [input, message] : inputs) {
    const Result result = multiply(input);
    EXPECT_TRUE(failed_with(result, 1, message));
    EXPECT_TRUE(contains(result.err, "x.npy"));
  }
  EXPECT_EQ(read_file(output()), "earlier");
}

TEST_F(Matmul, NamesWhatItCannotFindOrUse) {
  folder().write("x.npy", npy_file(gaussian(DType::f32, 1, k, 1)));
  const std::vector<std::pair<std::string, const char*>> calls{
      {"--layer absent --input x.npy --output y.npy", "absent"},
      {"--layer norm.weight --input x.npy --output y.npy", "norm.weight"},
      {"--layer proj --input absent.npy --output y.npy", "cannot read absent.npy: No such file"},
      {"--layer proj --input model --output y.npy", "cannot read model: Is a directory"},
      {"--layer proj --input x.npy --output absent/y.npy", "cannot write absent/y.npy: No such file"},
      {"--layer proj --input x.npy --output model", "cannot write model: it is not a regular file"},
  };
  for (const auto& [options, message] : calls) {
    EXPECT_TRUE(failed_with(run("matmul model --device cpu " + options), 1, message));
  }
  EXPECT_EQ(files_in_folder(), 2);
}

TEST_F(Matmul, TakesOneExpertWithItsBias) {
  folder().write("experts.gguf", gguf_file({{"up.weight", "Q4_0", {2, 1, 32}, std::string(36, '\0')},
                                            float_tensor("up.bias", {2, 1}, {3, 5})}));
  folder().write("x.npy", npy_file(gaussian(DType::f32, 1, 32, 1)));
  const std::string call = "matmul experts.gguf --layer up --input x.npy --output y.npy --device cpu";
  EXPECT_TRUE(failed_with(run(call), 2, "--expert"));
  EXPECT_TRUE(failed_with(run(call + " --expert 2"), 1, "from 0 to 1"));
  output_of(call + " --expert 1");
  EXPECT_EQ(load_npy(output(), DType::f32, 1, 1).get(0, 0), 5);
}

TEST_F(Matmul, AFailedWriteLeavesTheEarlierOutputAndNothingElse) {
  folder().write("x.npy", npy_file(gaussian(DType::f32, 64, k, 1)));
  folder().write("y.npy", "earlier");
  const Result result = run("matmul model --layer proj --input x.npy --output y.npy --device cpu", "ulimit -f 8 &&");
  EXPECT_TRUE(failed_with(result, 1, "y.npy: File too large"));
  EXPECT_EQ(read_file(output()), "earlier");
  EXPECT_EQ(files_in_folder(), 3);
}

TEST_F(Matmul, RefusesToReplaceTheModel) {
  folder().write("x.npy", npy_file(gaussian(DType::f32, 1, k, 1)));
  folder().write("pytorch_model.bin", "weights");
  for (const std::string file : {"model/model.safetensors", "model/config.json", "pytorch_model.bin"}) {
    const Result result = run("matmul model --layer proj --input x.npy --device cpu --output " + file);
    EXPECT_TRUE(failed_with(result, 2, "would replace a file that is no array"));
  }
  const HostArray x = gaussian(DType::f32, 1, k, 1);
  EXPECT_LE(harness::relative_error(product(npy_file(x), DType::f32, 1), exact(x)), 1e-4);
}

TEST_F(Matmul, KeepsADanglingLinkAndTheEarlierOutputsMode) {
  fs::create_symlink("target.npy", output());
  const std::string input = npy_file(gaussian(DType::f32, 1, k, 1));
  product(input, DType::f32, 1);
  EXPECT_TRUE(fs::is_symlink(output()));
  constexpr fs::perms only_mine = fs::perms::owner_read | fs::perms::owner_write;
  fs::permissions(output(), only_mine);
  product(input, DType::f32, 1);
  EXPECT_EQ(fs::status(output()).permissions(), only_mine);
}

TEST_F(Matmul, WritesThroughALink) {
  fs::create_symlink(folder().write("elsewhere/target.npy", "earlier"), output());
  const HostArray x = gaussian(DType::f32, 1, k, 1);
  EXPECT_LE(harness::relative_error(product(npy_file(x), DType::f32, 1), exact(x)), 1e-4);
  EXPECT_TRUE(fs::is_symlink(output()));
}

TEST_F(Matmul, RefusesAnInputThatOverflowsItsNewType) {
  HostArray x = gaussian(DType::f64, 3, k, 1);
  x.set(2, 5, -70000);
  EXPECT_TRUE(failed_with(multiply(npy_file(x), "--device cpu --dtype f16"), 1,
                          "-70000 in row 2, column 5, which is too large for f16"));
  x.set(1, 0, 1e300);
  EXPECT_TRUE(failed_with(multiply(npy_file(x)), 1, "1e+300 in row 1, column 0, which is too large for f32"));
  EXPECT_FALSE(fs::exists(output()));
}

TEST_F(Matmul, PassesOnWhatWasNeverFinite) {
  HostArray x = gaussian(DType::f64, 2, k, 1);
  x.set(0, 7, std::numeric_limits<double>::infinity());
  const HostArray y = product(npy_file(x), DType::f32, 2);
  EXPECT_FALSE(std::isfinite(y.get(0, 0)));
  EXPECT_NEAR(y.get(1, 0), exact(x).get(1, 0), 1e-4);
}

TEST_F(Matmul, WarnsOfAResultThatOverflows) {
  HostArray x(DType::f16, 1, k);
  x.fill(60000);
  const Result result = multiply(npy_file(x));
  EXPECT_EQ(result.status, 0);
  EXPECT_TRUE(contains(result.err, "warning: row 0 of the input is finite, but its result is not finite in f16"));
}

}  // namespace
}  // namespace nybble::test
