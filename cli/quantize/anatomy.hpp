// What a model's tensors are, told from how they are numbered and how their shapes fit together. A file does not say
// which kind of module a matrix belongs to, and each architecture has its own names.
#pragma once

#include <nybble/checkpoint.hpp>

#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace nybble::cli {

// A tensor's name without ".weight".
std::string_view stem_of(const Entry& tensor);

// The two stacks of a block of gated experts: [experts, 2 * inner, width] and [experts, width, inner].
struct ExpertStacks {
  const Entry* gate_up;
  const Entry* down;
  bool inputs_first;  // each expert's matrix is stored transposed
};

class Anatomy {
 public:
  // Of the model's tensors of floats, which must outlive it.
  explicit Anatomy(std::span<const Entry* const> tensors);

  // Numbered modules, such as "model.layers.7". A file without any counts as one layer.
  bool has_layers() const { return matrices_by_layer_.size() > matrices_by_layer_.count(""); }

  // Why a matrix is not simply one of a layer's projections; null if it is.
  const char* reason_to_keep(const Entry& matrix) const;

  // Whether a matrix belongs to one of several numbered modules within its layer.
  static bool is_expert(const Entry& matrix);

  // Nothing unless the tensor is one of such a pair.
  std::optional<ExpertStacks> stacks_with(const Entry& tensor) const;

 private:
  using Tensors = std::vector<const Entry*>;
  using Groups = std::map<std::string_view, Tensors>;

  void count_experts();
  bool is_vocabulary(const Entry& matrix) const;
  bool is_router(const Entry& matrix) const;

  Groups matrices_by_layer_;  // those outside the layers are under ""
  Groups matrices_by_module_;
  Groups stacks_by_module_;
  std::map<std::string_view, int64_t> experts_by_block_;
};

}  // namespace nybble::cli
