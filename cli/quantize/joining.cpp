#include "quantize/joining.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "error.hpp"

namespace nybble::cli {
namespace {

// Takes the parts out of a list, and puts what they make into it.
class Joiner {
 public:
  explicit Joiner(std::vector<CopiedTensor>& tensors) : tensors_(tensors) {
    for (size_t i = 0; i < tensors.size(); ++i) positions_[tensors[i].name] = i;
  }

  bool has(const std::string& name) const { return positions_.contains(name); }

  // Along their first dimension. With `experts`, the result is then cut into as many matrices.
  void join(const std::string& name, const std::vector<std::string>& parts, int64_t experts = 0) {
    CopiedTensor joined{name, {}, {}};
    for (const std::string& part : parts) {
      if (!has(part)) fail("the model lacks {}, which is a part of {}", part, name);
      CopiedTensor& taken = tensors_[positions_.at(part)];
      const Entry* tensor = joined.parts.emplace_back(taken.parts.at(0));
      const Entry* first = joined.parts[0];
      if (tensor->format != first->format || tensor->shape.empty() || tensor->shape.size() != first->shape.size() ||
          !std::equal(first->shape.begin() + 1, first->shape.end(), tensor->shape.begin() + 1)) {
        fail("{} and {} differ in type or shape, but are parts of {}", first->name, part, name);
      }
      const int64_t rows_before = joined.shape.empty() ? 0 : joined.shape[0];
      joined.shape = tensor->shape;
      joined.shape[0] += rows_before;
      taken.parts.clear();
    }
    if (experts != 0) {
      joined.shape[0] /= experts;
      joined.shape.insert(joined.shape.begin(), experts);
    }
    tensors_.push_back(std::move(joined));
  }

  void finish() {
    std::erase_if(tensors_, [](const CopiedTensor& tensor) { return tensor.parts.empty(); });
  }

 private:
  std::vector<CopiedTensor>& tensors_;
  std::map<std::string, size_t> positions_;
};

}  // namespace

std::optional<std::string_view> experts_of(std::string_view name, const ExpertNames& names) {
  constexpr std::string_view module = ".experts.";
  const size_t at = name.rfind(module);
  if (at == std::string_view::npos) return std::nullopt;
  const std::string_view rest =
      name.substr(std::min(name.find_first_not_of("0123456789", at + module.size()), name.size()));
  const auto is_it = [rest](std::string_view layer) { return rest == fmt::format(".{}.weight", layer); };
  if (std::ranges::none_of(names.gate_up_down, is_it)) return std::nullopt;
  return name.substr(0, at + module.size() - 1);
}

void stack_experts(std::vector<CopiedTensor>& tensors, const ExpertNames& names) {
  std::set<std::string> blocks;
  for (const CopiedTensor& tensor : tensors) {
    if (const auto block = experts_of(tensor.name, names)) blocks.emplace(*block);
  }
  const auto [gate, up, down] = names.gate_up_down;
  Joiner joiner(tensors);
  for (const std::string& block : blocks) {
    std::vector<std::string> firsts;
    std::vector<std::string> seconds;
    const auto layer = [&](std::string_view part) {
      return fmt::format("{}.{}.{}.weight", block, seconds.size(), part);
    };
    do {
      if (!gate.empty()) firsts.push_back(layer(gate));
      firsts.push_back(layer(up));
      seconds.push_back(layer(down));
    } while (joiner.has(layer(down)));
    joiner.join(block + (gate.empty() ? ".up_proj" : ".gate_up_proj"), firsts, std::ssize(seconds));
    joiner.join(block + ".down_proj", seconds, std::ssize(seconds));
  }
  joiner.finish();
}

void join_convolutions(std::vector<CopiedTensor>& tensors) {
  std::vector<std::string> modules;
  for (const CopiedTensor& tensor : tensors) {
    if (tensor.name.ends_with(".q_conv1d.weight")) modules.push_back(tensor.name.substr(0, tensor.name.rfind("q_")));
  }
  Joiner joiner(tensors);
  for (const std::string& module : modules) {
    joiner.join(module + "conv1d.weight",
                {module + "q_conv1d.weight", module + "k_conv1d.weight", module + "v_conv1d.weight"});
  }
  joiner.finish();
}

}  // namespace nybble::cli
