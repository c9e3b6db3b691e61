#include "quantize/anatomy.hpp"

#include <algorithm>
#include <cctype>

namespace nybble::cli {
namespace {

// "a.b.c" has the parent "a.b" and the leaf "c".
std::string_view parent_of(std::string_view path) {
  const size_t dot = path.rfind('.');
  return path.substr(0, dot == std::string_view::npos ? 0 : dot);
}

std::string_view leaf_of(std::string_view path) { return path.substr(path.rfind('.') + 1); }

bool is_numbered(std::string_view path) {
  return !path.empty() && std::ranges::all_of(leaf_of(path), [](unsigned char c) { return std::isdigit(c); });
}

// The outermost numbered module above a matrix, such as "model.layers.7"; empty if there is none.
std::string_view layer_of(const Entry& matrix) {
  std::string_view layer;
  for (auto path = parent_of(stem_of(matrix)); !path.empty(); path = parent_of(path)) {
    if (is_numbered(path)) layer = path;
  }
  return layer;
}

// Half of the outputs may be a gate.
bool feeds(const Entry& from, const Entry& to) {
  return &from != &to && (from.n() == to.k() || from.n() == 2 * to.k());
}

bool are_gate_up_and_down(const Entry& gate_up, const Entry& down, bool inputs_first) {
  const size_t n = inputs_first ? 2 : 1;
  const size_t k = inputs_first ? 1 : 2;
  return gate_up.shape[0] == down.shape[0] && gate_up.shape[n] == 2 * down.shape[k] &&
         gate_up.shape[k] == down.shape[n];
}

// A name can only ever keep a matrix as it is. This serves a file with too few tensors to show their roles, and a
// router that is a small network of its own.
const char* role_by_name(std::string_view stem) {
  const std::string_view leaf = leaf_of(stem);
  if (leaf.find("emb") != std::string_view::npos || leaf == "wte" || leaf == "wpe" || leaf == "shared" ||
      leaf.ends_with("_bias")) {
    return "an embedding";
  }
  if (stem == "output" || leaf.ends_with("head") || leaf == "output_layer" || leaf == "score" || leaf == "classifier") {
    return "an output head";
  }
  for (auto path = stem; !path.empty(); path = parent_of(path)) {
    if (leaf_of(path) == "gate" || leaf_of(path) == "router") return "a router";
  }
  return nullptr;
}

}  // namespace

std::string_view stem_of(const Entry& tensor) {
  return tensor.name.ends_with(".weight") ? parent_of(tensor.name) : tensor.name;
}

Anatomy::Anatomy(std::span<const Entry* const> tensors) {
  for (const Entry* tensor : tensors) {
    if (tensor->shape.size() == 3) stacks_by_module_[parent_of(stem_of(*tensor))].push_back(tensor);
    if (tensor->shape.size() != 2 || !tensor->name.ends_with(".weight")) continue;
    matrices_by_layer_[layer_of(*tensor)].push_back(tensor);
    matrices_by_module_[parent_of(stem_of(*tensor))].push_back(tensor);
  }
  count_experts();
}

// Experts are stacks, or numbered modules within a layer. Their block is the module that holds them and their router.
void Anatomy::count_experts() {
  for (const auto& [module, matrices] : matrices_by_module_) {
    if (is_expert(*matrices[0])) ++experts_by_block_[parent_of(parent_of(module))];
  }
  for (const auto& [module, stacks] : stacks_by_module_) {
    for (const Entry* stack : stacks) {
      if (!stacks_with(*stack)) continue;
      const bool is_own_module = stack->name.ends_with(".weight");
      experts_by_block_[is_own_module ? module : parent_of(module)] = stack->shape[0];
    }
  }
}

bool Anatomy::is_expert(const Entry& matrix) {
  const std::string_view module = parent_of(stem_of(matrix));
  return is_numbered(module) && module != layer_of(matrix);
}

std::optional<ExpertStacks> Anatomy::stacks_with(const Entry& tensor) const {
  const auto found = stacks_by_module_.find(parent_of(stem_of(tensor)));
  if (tensor.shape.size() != 3 || found == stacks_by_module_.end() || found->second.size() != 2) return std::nullopt;
  const Tensors& pair = found->second;
  for (const int first : {0, 1}) {
    for (const bool inputs_first : {false, true}) {
      if (!are_gate_up_and_down(*pair[first], *pair[1 - first], inputs_first)) continue;
      return ExpertStacks{pair[first], pair[1 - first], inputs_first};
    }
  }
  return std::nullopt;
}

const char* Anatomy::reason_to_keep(const Entry& matrix) const {
  if (const char* role = role_by_name(stem_of(matrix))) return role;
  if (has_layers() && layer_of(matrix).empty()) return "outside the numbered layers, as embeddings and heads are";
  if (has_layers() && is_vocabulary(matrix)) return "an embedding or a head";
  if (is_router(matrix)) return "a router";
  // Such as a gate for each head. It would save nothing.
  constexpr int64_t few = 64;
  if (matrix.n() < few && matrix.n() * 32 <= matrix.k()) return "its few outputs decide much";
  return nullptr;
}

// A layer that predicts a further token may have its own. It is like the model's tallest, and feeds nothing.
bool Anatomy::is_vocabulary(const Entry& matrix) const {
  const auto outside = matrices_by_layer_.find("");
  if (outside == matrices_by_layer_.end()) return false;
  return matrix.shape == std::ranges::max(outside->second, {}, &Entry::n)->shape &&
         std::ranges::none_of(matrices_by_layer_.at(layer_of(matrix)),
                              [&](const Entry* other) { return feeds(matrix, *other); });
}

// It lies beside experts and has an output for each, and perhaps some for experts without weights. A shared expert may
// be just as narrow, but has a second matrix that leads back.
bool Anatomy::is_router(const Entry& matrix) const {
  const std::string_view module = parent_of(stem_of(matrix));
  const bool leads_back = std::ranges::any_of(matrices_by_module_.at(module), [&](const Entry* other) {
    return feeds(matrix, *other) && feeds(*other, matrix);
  });
  for (auto block = module; !leads_back && !block.empty(); block = parent_of(block)) {
    const auto experts = experts_by_block_.find(block);
    if (experts != experts_by_block_.end()) return matrix.n() >= experts->second && matrix.n() < 2 * experts->second;
  }
  return false;
}

}  // namespace nybble::cli
