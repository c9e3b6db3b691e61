#include <gtest/gtest.h>
#include <nybble/checkpoint.hpp>

#include <cmath>

#include "core/refusal.hpp"
#include "support/model_files.hpp"
#include "support/temporary_folder.hpp"

namespace nybble::test {
namespace {

// Two layers, in which every weight is 1 until a test says otherwise.
class Importance : public testing::Test {
 protected:
  static constexpr int64_t width = 4;

  Importance() {
    for (const std::string layer : {"model.layers.0.", "model.layers.1."}) {
      weights_[layer + "input_layernorm.weight"].assign(width, 1);
      for (const char* name : {"self_attn.q", "self_attn.v", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down"}) {
        weights_[layer + name + "_proj.weight"].assign(width * width, 1);
      }
    }
  }

  // `count` weights from `first` on, `step` apart.
  void set(const std::string& name, int first, int count, int step, float value) {
    for (int i = 0; i < count; ++i) weights_.at("model.layers." + name + ".weight").at(first + i * step) = value;
  }
  void set_row(const std::string& name, int row, float value) { set(name, row * width, width, 1, value); }
  void set_column(const std::string& name, int column, float value) { set(name, column, width, width, value); }

  Checkpoint open() const {
    TestTensors tensors;
    for (const auto& [name, values] : weights_) {
      tensors.push_back(values.size() == width ? float_tensor(name, {width}, values)
                                               : float_tensor(name, {width, width}, values));
    }
    return Checkpoint(folder_.write("model.safetensors", safetensors_file(tensors)));
  }

  // Of one input of the second layer's projection, over that of the last.
  float ratio(const std::string& projection, int input) const {
    const std::vector<float> importance = open().importance("model.layers.1." + projection);
    return importance.at(input) / importance.back();
  }

 private:
  std::map<std::string, std::vector<float>> weights_;
  TemporaryFolder folder_;
};

TEST_F(Importance, OfDownFollowsTheRowsThatFeedIt) {
  set_row("1.mlp.gate_proj", 0, 2);
  set_row("1.mlp.up_proj", 0, 3);
  set_column("1.mlp.down_proj", 1, 0.5);
  EXPECT_FLOAT_EQ(ratio("mlp.down_proj", 0), 4 * 9);
  EXPECT_FLOAT_EQ(ratio("mlp.down_proj", 1), 4);
  EXPECT_FLOAT_EQ(ratio("mlp.up_proj", 0), 1);
}

TEST_F(Importance, OfAttentionFollowsTheStreamTheNormAndV) {
  set("1.input_layernorm", 1, 1, 1, 3);
  set_column("1.self_attn.v_proj", 2, 2);
  EXPECT_FLOAT_EQ(ratio("self_attn.q_proj", 1), 9);
  EXPECT_FLOAT_EQ(ratio("self_attn.q_proj", 2), 0.25);
  set_row("0.mlp.down_proj", 0, 10);
  EXPECT_GT(ratio("self_attn.q_proj", 0), 4);
}

TEST_F(Importance, LeavesOutNormsThatAreStoredLessOne) {
  set("0.input_layernorm", 0, 1, 1, -0.1F);
  set("1.input_layernorm", 0, 1, 1, -0.1F);
  EXPECT_FLOAT_EQ(ratio("self_attn.q_proj", 0), 1);
}

TEST_F(Importance, IsFiniteWhateverTheWeights) {
  set_column("1.mlp.down_proj", 0, 0);
  EXPECT_TRUE(std::isfinite(ratio("mlp.down_proj", 0)));
  set_row("1.mlp.up_proj", 2, NAN);
  EXPECT_TRUE(std::isfinite(ratio("mlp.down_proj", 2)));
  EXPECT_TRUE(refuses([&] { open().importance("model.layers.0.input_layernorm"); }, "is not a matrix"));
}

}  // namespace
}  // namespace nybble::test
