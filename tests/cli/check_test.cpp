#include "cli/program.hpp"
#include "support/model_files.hpp"

namespace nybble::test {
namespace {

class Check : public Program {
 protected:
  Check() {
    const TestLayer wide = random_layer({.n = 64, .k = 256});
    folder().write("model.gguf", gguf_file({q4_0_tensor("a.weight", wide), q4_0_tensor("b.weight", wide),
                                            q4_0_tensor("c.weight", random_layer({.n = 16, .k = 64}))}));
  }
};

TEST_F(Check, PassesOnGeneratedMatrices) {
  const std::string text = output_of("check");
  EXPECT_TRUE(contains(text, "act-order"));
  EXPECT_TRUE(contains(text, "\n224 checks passed, 0 failed, 0 skipped.\n"));
}

TEST_F(Check, TakesOneLayerOfEachKindAndCountsSkipsApart) {
  const std::string text = output_of("check model.gguf");
  EXPECT_TRUE(contains(text, ":\n  a (Q4_0, 64x256)\n  c (Q4_0, 16x64)\n\n"));
  EXPECT_TRUE(contains(text, "\n50 checks passed, 0 failed, 6 skipped.\n"));
  EXPECT_TRUE(contains(text, "promised from K = 256; K is 64"));
}

TEST_F(Check, FailsOnAWrongProduct) {
  const Result result = run_with_fault("check model.gguf", "one_percent_off");
  EXPECT_TRUE(failed_with(result, 1, "6 checks failed"));
  EXPECT_TRUE(contains(result.out, "FAILED accurate in f32: a (Q4_0, 64x256); M = 5, f32 to f32: error 1.00e-02"));
}

TEST_F(Check, FailsWhenThereIsNothingToCheck) {
  folder().write("dense.gguf", gguf_file({float_tensor("norm.weight", {2}, {1, 2})}));
  EXPECT_TRUE(failed_with(run("check dense.gguf --device cpu"), 1, "no quantized layer"));
}

}  // namespace
}  // namespace nybble::test
