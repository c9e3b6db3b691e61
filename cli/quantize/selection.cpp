#include "quantize/selection.hpp"

#include <algorithm>
#include <map>
#include <numeric>
#include <optional>

#include "error.hpp"

namespace nybble::cli {
namespace {

constexpr int64_t smallest_group = 32;

std::optional<DType> float_type(const Entry& entry) {
  if (entry.format == "F16") return DType::f16;
  if (entry.format == "BF16") return DType::bf16;
  return entry.format == "F32" ? std::optional(DType::f32) : std::nullopt;
}

bool holds(std::string_view text, std::string_view part) { return text.find(part) != std::string::npos; }

// A file does not say what kind of module a matrix belongs to, so its name must.
const char* role_of(std::string_view stem) {
  const std::string_view name = stem.substr(stem.rfind('.') + 1);
  const auto is_one_of = [name](std::initializer_list<std::string_view> names) {
    return std::ranges::count(names, name) != 0;
  };
  if (holds(name, "emb") || is_one_of({"wte", "wpe", "shared", "relative_attention_bias"})) return "an embedding";
  if (stem == "output" || is_one_of({"lm_head", "output_layer", "head", "score", "classifier"})) {
    return "an output head";
  }
  return is_one_of({"gate", "router", "shared_expert_gate"}) ? "a router" : nullptr;
}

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

}  // namespace

Selection select_layers(const Checkpoint& model, int64_t group_size, std::span<const std::string> ignored) {
  const std::vector<Entry> entries = model.entries();
  std::ranges::for_each(entries, require_plain);
  require_not_transposed(entries);
  for (const std::string& text : ignored) {
    if (std::ranges::any_of(entries, [&](const Entry& entry) { return holds(entry.name, text); })) continue;
    fail<UsageError>("--ignore has '{}', which is in no tensor's name; `nybble inspect` lists them", text);
  }

  constexpr std::string_view suffix = ".weight";
  Selection selection;
  for (const Entry& entry : entries) {
    const auto dtype = float_type(entry);
    if (dtype && entry.name.ends_with(suffix) && entry.shape.size() == 2 && entry.bytes != 0) {
      const std::string stem = entry.name.substr(0, entry.name.size() - suffix.size());
      const char* reason = role_of(stem);
      if (std::ranges::any_of(ignored, [&](const std::string& text) { return holds(entry.name, text); })) {
        reason = "ignored";
      }
      if (reason == nullptr && entry.k() % smallest_group != 0) reason = "K is no multiple of 32";
      if (reason == nullptr) {
        // The format's library takes only whole groups.
        selection.layers.push_back({entry, stem, *dtype, std::gcd(group_size, entry.k())});
        continue;
      }
      selection.kept_matrices.push_back({stem, reason});
    }
    selection.copied.push_back(entry);
  }
  if (selection.layers.empty()) {
    fail(
        "the model has no layer to quantize: no F16, BF16 or F32 matrix called *.weight whose K is a multiple of 32, "
        "but for embeddings, heads, routers and ignored ones");
  }
  return selection;
}

}  // namespace nybble::cli
