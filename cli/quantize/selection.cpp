#include "quantize/selection.hpp"

#include <algorithm>
#include <map>
#include <numeric>
#include <optional>
#include <set>
#include <utility>

#include "error.hpp"
#include "quantize/anatomy.hpp"
#include "quantize/joining.hpp"

namespace nybble::cli {
namespace {

constexpr int64_t smallest_group = 32;
constexpr const char* way_out = "--not-for-transformers writes the model all the same";

std::optional<DType> float_type(const Entry& entry) {
  if (entry.format == "F16") return DType::f16;
  if (entry.format == "BF16") return DType::bf16;
  return entry.format == "F32" ? std::optional(DType::f32) : std::nullopt;
}

bool holds(std::string_view text, std::string_view part) { return text.find(part) != std::string::npos; }

// A bias shows which side of a matrix holds its outputs.
void require_not_transposed(const std::vector<Entry>& entries) {
  std::map<std::string_view, const Entry*> by_name;
  for (const Entry& entry : entries) by_name[entry.name] = &entry;
  for (const Entry& entry : entries) {
    if (!entry.name.ends_with("weight") || entry.shape.size() != 2 || entry.n() == entry.k()) continue;
    const auto bias = by_name.find(entry.name.substr(0, entry.name.rfind("weight")) + "bias");
    if (bias == by_name.end() || bias->second->shape != std::vector{entry.k()}) continue;
    fail("{} is stored inputs first, as GPT-2's Conv1D layers are; compressed-tensors holds only Linear layers",
         entry.name);
  }
}

void require_plain(const Entry& entry) {
  if (entry.kind == EntryKind::unsupported) fail("{}", entry.problem);
  // GGUF's Q8_0, Q6_K and the like are listed as dense, but safetensors has no such types to copy them as.
  if (entry.kind == EntryKind::layer || entry.format.starts_with('Q')) {
    fail("{} is already quantized, as {}; give a model with F16, BF16 or F32 weights", entry.name, entry.format);
  }
}

bool looks_like_a_layer(const Entry& entry) {
  return float_type(entry) && entry.bytes != 0 &&
         (entry.shape.size() == 2 || (entry.shape.size() == 3 && std::min(entry.n(), entry.k()) >= smallest_group));
}

class Selector {
 public:
  Selector(std::span<const Entry* const> floats, const ModelTypes& types, const QuantizeArguments& arguments)
      : anatomy_(floats), types_(types), expert_names_(types.expert_names()), arguments_(arguments) {
    for (const Entry* entry : floats) {
      const auto experts = experts_with(*entry);
      if (experts && reason_to_keep(*entry) != nullptr) kept_experts_.insert(*experts);
    }
  }

  void add(const Entry& entry) {
    if (looks_like_a_layer(entry)) {
      const char* reason = entry.shape.size() == 2 ? add_matrix(entry) : add_stack(entry);
      if (reason == nullptr) return;
      selection_.kept.push_back({&entry, reason});
    }
    selection_.copied.push_back({entry.name, entry.shape, {&entry}});
  }

  Selection finish() && {
    choose_groups();
    selection_.has_layers = anatomy_.has_layers();
    selection_.dequantize_on_load = types_.can_dequantize_on_load();
    if (kept_stacks_) {
      warn(
          "the experts stay as they are, since transformers cannot open this architecture's in 4 bits; "
          "--not-for-transformers quantizes them");
    }
    if (selection_.misleads_transformers) {
      warn("transformers by itself cannot open these 4-bit experts; open the model with nybble");
    }
    if (for_transformers() && types_.joins_convolutions()) join_convolutions(selection_.copied);
    if (for_transformers() && expert_names_ && expert_names_->loader == ExpertLoader::stacks_them) {
      stack_experts(selection_.copied, *expert_names_);
    }
    return std::move(selection_);
  }

 private:
  bool for_transformers() const { return !arguments_.not_for_transformers; }

  bool is_ignored(const Entry& entry) const {
    return std::ranges::any_of(arguments_.ignored, [&](const std::string& text) { return holds(entry.name, text); });
  }

  void warn(std::string text) { selection_.warnings.push_back(std::move(text)); }

  std::optional<std::string_view> experts_with(const Entry& matrix) const {
    return expert_names_ && matrix.shape.size() == 2 ? experts_of(matrix.name, *expert_names_) : std::nullopt;
  }

  // Of a matrix by itself; null if there is none.
  const char* reason_to_keep(const Entry& entry) const {
    const std::string_view stem = stem_of(entry);
    if (is_ignored(entry)) return "ignored";
    if (stem == entry.name) return "not a linear layer's weight";
    if (const char* reason = experts_with(entry) ? nullptr : anatomy_.reason_to_keep(entry)) return reason;
    if (entry.k() % smallest_group != 0) return "K is no multiple of 32";
    const bool is_misread = for_transformers() && holds(stem, "weight");
    return is_misread ? "transformers misreads a 4-bit layer with 'weight' in its name" : nullptr;
  }

  // These two give the reason for adding nothing. The experts of a block are all quantized, or none.
  const char* add_matrix(const Entry& entry) {
    if (const char* reason = reason_to_keep(entry)) return reason;
    if (const auto experts = experts_with(entry); experts && kept_experts_.contains(*experts)) {
      return "another layer of these experts stays as it is";
    }
    const std::string_view stem = stem_of(entry);
    const SelectedLayer whole{std::string(stem), entry.shape, &entry, float_type(entry).value()};
    const RearrangedMatrix* rearranged = for_transformers() ? types_.rearranged_matrix(stem) : nullptr;
    if (rearranged == nullptr) {
      selection_.layers.push_back(whole);
    } else if (rearranged->parts.empty() || entry.n() % std::ssize(rearranged->parts) != 0) {
      return "transformers rearranges it as it loads";
    } else {
      add_parts(whole, stem.substr(0, stem.size() - rearranged->ending.size()), rearranged->parts);
    }
    return nullptr;
  }

  const char* add_stack(const Entry& entry) {
    const auto stacks = anatomy_.stacks_with(entry);
    if (!stacks) return is_ignored(entry) ? "ignored" : "its shape does not show it to be gated experts";
    const bool is_odd = stacks->down->n() % smallest_group != 0 || stacks->down->k() % smallest_group != 0;
    if (is_odd || is_ignored(*stacks->gate_up) || is_ignored(*stacks->down)) {
      const char* reason = is_odd ? "the experts' K is no multiple of 32" : "ignored";
      if (for_transformers() && expert_names_ && expert_names_->loader == ExpertLoader::needs_layers) {
        fail(
            "{} would stay as it is ({}), but transformers opens this architecture only with all its experts in 4 "
            "bits; {}",
            entry.name, reason, way_out);
      }
      return reason;
    }
    SelectedLayer whole{.stem = std::string(stem_of(entry)),
                        .shape = entry.shape,
                        .source = &entry,
                        .dtype = float_type(entry).value(),
                        .inputs_first = stacks->inputs_first};
    if (whole.inputs_first) std::swap(whole.shape[1], whole.shape[2]);

    if (expert_names_ && stacks->down->name.ends_with(".experts.down_proj")) {
      const std::span all(expert_names_->gate_up_down);
      const std::string module = whole.stem.substr(0, whole.stem.rfind('.'));
      for (; whole.first_expert < whole.experts(); ++whole.first_expert) {
        add_parts(whole, fmt::format("{}.{}.", module, whole.first_expert),
                  &entry == stacks->down ? all.subspan(2) : all.first(2));
      }
      selection_.misleads_transformers = for_transformers() && expert_names_->loader == ExpertLoader::none;
    } else if (!for_transformers()) {
      selection_.layers.push_back(std::move(whole));
    } else {
      kept_stacks_ = true;
      return "experts that transformers cannot open in 4 bits";
    }
    return nullptr;
  }

  // They share the outputs of one matrix evenly.
  void add_parts(SelectedLayer layer, std::string_view prefix, std::span<const std::string_view> parts) {
    layer.shape = {layer.n() / std::ssize(parts), layer.k()};
    for (const std::string_view part : parts) {
      layer.stem = fmt::format("{}{}", prefix, part);
      selection_.layers.push_back(layer);
      layer.first_output += layer.n();
    }
  }

  // The format's library takes only whole groups.
  void choose_groups() {
    const int64_t asked = arguments_.group_size.value_or(smallest_group);
    int64_t& size = selection_.group_size = asked;
    for (const SelectedLayer& layer : selection_.layers) size = std::gcd(size, layer.k());
    if (size != asked) warn(fmt::format("the groups are of {}, since {} does not divide every layer's K", size, asked));

    const auto is_expert = [](const SelectedLayer& layer) {
      return layer.source->shape.size() == 3 || Anatomy::is_expert(*layer.source);
    };
    const bool needs_symmetry = for_transformers() && std::ranges::any_of(selection_.layers, is_expert);
    selection_.zero_points = !needs_symmetry && (arguments_.zero_points || !arguments_.group_size);
    if (needs_symmetry && arguments_.zero_points) {
      warn("there are no zero points, since transformers cannot open experts that have them");
    }
  }

  Anatomy anatomy_;
  const ModelTypes& types_;
  std::optional<ExpertNames> expert_names_;
  const QuantizeArguments& arguments_;
  std::set<std::string_view> kept_experts_;
  Selection selection_;
  bool kept_stacks_ = false;
};

}  // namespace

Selection select_layers(const std::vector<Entry>& entries, const ModelTypes& types,
                        const QuantizeArguments& arguments) {
  std::ranges::for_each(entries, require_plain);
  require_not_transposed(entries);
  if (const auto type = types.hopeless_type(); type && !arguments.not_for_transformers) {
    fail("transformers cannot open a 4-bit {}, since it rearranges some of its layers as it loads them; {}", *type,
         way_out);
  }
  std::vector<const Entry*> floats;
  for (const Entry& entry : entries) {
    if (looks_like_a_layer(entry)) floats.push_back(&entry);
  }
  Selector selector(floats, types, arguments);
  for (const Entry& entry : entries) selector.add(entry);
  Selection selection = std::move(selector).finish();

  for (const std::string& text : arguments.ignored) {
    const auto holds_text = [&](const Entry& entry) { return holds(entry.name, text); };
    if (std::ranges::none_of(entries, holds_text)) {
      fail<UsageError>("--ignore has '{}', which is in no tensor's name; `nybble inspect` lists them", text);
    }
    if (std::ranges::none_of(floats, [&](const Entry* entry) { return holds_text(*entry); })) {
      selection.warnings.push_back(fmt::format("--ignore has '{}', which is in no matrix's name", text));
    }
  }
  if (selection.layers.empty()) {
    const std::string example = selection.kept.empty()
                                    ? "it has no matrix of F16, BF16 or F32"
                                    : fmt::format("the last matrix, {}, stays as it is ({})",
                                                  selection.kept.back().tensor->name, selection.kept.back().reason);
    fail("the model has no layer to quantize; {}", example);
  }
  return selection;
}

}  // namespace nybble::cli
