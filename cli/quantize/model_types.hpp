// The limits of transformers' loader, which depend on the architecture. These are facts about transformers 5.27, and
// `make test-architectures` tries them on the one that is installed.
#pragma once

#include <array>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace nybble::cli {

// What transformers does with a layer for each expert, in a 4-bit model.
enum class ExpertLoader { stacks_them, needs_layers, none };

// How a checkpoint names the layers of each expert. The gate's name is empty if there is none.
struct ExpertNames {
  std::array<std::string_view, 3> gate_up_down;
  ExpertLoader loader = ExpertLoader::stacks_them;
};

// A matrix by the end of its stem, and the ends of those that share its outputs evenly. With none, only transformers
// knows what it becomes, and it stays as it is.
struct RearrangedMatrix {
  std::string_view ending;
  std::vector<std::string_view> parts = {};
};

class ModelTypes {
 public:
  // From the text of a config.json, whose parts may each have a model_type.
  explicit ModelTypes(const std::string& config);

  // transformers takes 4-bit experts only as a layer each, and only for some architectures.
  std::optional<ExpertNames> expert_names() const;

  // It cuts, joins or renames some tensors as it loads them, but fails to in a 4-bit model. Then the writer must.
  const RearrangedMatrix* rearranged_matrix(std::string_view stem) const;
  bool joins_convolutions() const;

  // Whether it can unpack each layer as it reads it; see quantization_config.
  bool can_dequantize_on_load() const { return !types_.contains("hrm_text"); }

  // It cannot open any 4-bit model of this type.
  std::optional<std::string_view> hopeless_type() const;

 private:
  std::optional<std::string_view> first_of(std::span<const std::string_view> types) const;

  std::set<std::string, std::less<>> types_;
};

}  // namespace nybble::cli
