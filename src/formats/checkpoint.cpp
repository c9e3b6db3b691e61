#include "formats/checkpoint.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <numeric>

namespace nybble::impl::formats {
namespace {

struct Packing {
  const char* name;
  decltype(&recognize_other) recognize;
};

// The first to recognize a module has it.
constexpr auto packings = std::to_array<Packing>({
    {"Q4_0 matrices in GGUF", recognize_q4_0},
    {"4-bit AWQ (gemm)", recognize_awq},
    {"4-bit GPTQ (v1 and v2)", recognize_gptq},
});

constexpr std::string_view weight_suffix = ".weight";

Error about(std::string_view name, const Error& error) {
  std::string message = fmt::format("cannot read '{}': {}", name, error.what());
  if (error.status() == NYBBLE_UNSUPPORTED) {
    for (const Packing& packing : packings) {
      message += &packing == &packings.front() ? "; nybble reads " : &packing == &packings.back() ? " and " : ", ";
      message += packing.name;
    }
  }
  // What the core takes for a caller's mistake is here the file's.
  return {error.status() == NYBBLE_INVALID_ARGUMENT ? nybble_status{NYBBLE_BAD_FILE} : error.status(), message};
}

// "a.b.qweight" is part "qweight" of "a.b", and "a.b.weight.absmax" is its part "weight.absmax".
std::pair<std::string, std::string> stem_and_part(const Tensor& tensor) {
  const std::string& name = tensor.name;
  if (tensor.in_blocks && !name.ends_with(weight_suffix)) return {name, "weight"};
  const size_t dot = std::min(name.rfind(".weight."), name.rfind('.'));
  if (dot == std::string::npos) return {"", name};
  return {name.substr(0, dot), name.substr(dot + 1)};
}

std::map<std::string, Module> modules_of(const Tensors& tensors) {
  std::map<std::string, Module> modules;
  for (const auto& [name, tensor] : tensors) {
    const auto [stem, part] = stem_and_part(tensor);
    if (const auto [first, added] = modules[stem].parts.emplace(part, &tensor); !added) {
      fail(NYBBLE_BAD_FILE, "tensors '{}' and '{}' in {} name the same layer", first->second->name, name,
           tensor.file->name());
    }
  }
  return modules;
}

// Nothing, if the module is not quantized.
std::optional<Entry> layer_entry(const std::string& stem, const Module& module, const Config& config) {
  Entry entry{.name = stem};
  try {
    const auto recognizes = [&](const Packing& packing) { return packing.recognize(module, config, entry.layer); };
    if (std::ranges::none_of(packings, recognizes) && !recognize_other(module, config, entry.layer)) return {};
    for (const int64_t size : entry.layer.shape) {
      require(size >= 1 && size <= 1 << 30, "it is {}; each side must be from 1 to 2^30",
              fmt::join(entry.layer.shape, " x "));
    }
    if (module.find("bias") != nullptr) entry.bias = &module.get_floats("bias", {entry.layer.shape[0]});
  } catch (const Error& error) {
    entry.problem = about(stem, error);
  }
  // A damaged tensor is the cause of whatever else looks wrong.
  for (const auto& [part, tensor] : module.parts) {
    if (tensor->problem) entry.problem = about(stem, *tensor->problem);
    if (part != "bias") entry.bytes += tensor->bytes;
  }
  if (entry.problem) entry.bias = nullptr;
  return entry;
}

Entry tensor_entry(const Tensor& tensor) {
  return {.name = tensor.name,
          .layer = {.format = tensor.type, .shape = tensor.shape},
          .bytes = tensor.bytes,
          .problem = tensor.problem ? std::optional(about(tensor.name, *tensor.problem)) : std::nullopt};
}

// As `<`, but of two runs of digits the shorter comes first.
bool in_natural_order(std::string_view a, std::string_view b) {
  const size_t common = std::ranges::mismatch(a, b).in1 - a.begin();
  const auto digits_after = [common](std::string_view name) {
    return std::min(name.find_first_not_of("0123456789", common), name.size()) - common;
  };
  return std::pair(digits_after(a), a.substr(common)) < std::pair(digits_after(b), b.substr(common));
}

// The edits that turn `typed` into some stretch of `name`, so that "0.mlp.down" is close to a name that holds it.
size_t edits_to_match(std::string_view typed, std::string_view name) {
  std::vector<size_t> edits(typed.size() + 1);
  std::iota(edits.begin(), edits.end(), 0);
  size_t fewest = edits.back();
  for (const char letter : name) {
    size_t diagonal = 0;
    for (size_t i = 1; i < edits.size(); ++i) {
      const size_t by_substitution = diagonal + (typed[i - 1] == letter ? 0 : 1);
      diagonal = std::exchange(edits[i], std::min({by_substitution, edits[i] + 1, edits[i - 1] + 1}));
    }
    fewest = std::min(fewest, edits.back());
  }
  return fewest;
}

const Entry* nearest_layer(std::span<const Entry> entries, std::string_view typed) {
  constexpr size_t longest_compared = 128;
  const Entry* nearest = nullptr;
  size_t fewest = SIZE_MAX;
  for (const Entry& entry : entries) {
    if (entry.kind() != NYBBLE_ENTRY_LAYER) continue;
    const size_t edits = edits_to_match(typed.substr(0, longest_compared), entry.name);
    if (edits < fewest) std::tie(nearest, fewest) = std::pair(&entry, edits);
  }
  return nearest;
}

}  // namespace

Checkpoint::Checkpoint(const std::filesystem::path& path) : path_(path.string()), model_(open_model(path)) {
  for (const auto& [stem, module] : modules_of(model_.tensors)) {
    if (auto entry = layer_entry(stem, module, model_.config)) {
      entries_.push_back(std::move(*entry));
    } else {
      for (const auto& [part, tensor] : module.parts) entries_.push_back(tensor_entry(*tensor));
    }
  }
  std::ranges::sort(entries_, in_natural_order, &Entry::name);
  for (const Entry& entry : entries_) {
    if (!by_name_.emplace(entry.name, &entry).second) {
      fail(NYBBLE_BAD_FILE, "{} has both a layer and a tensor named '{}'", path_, entry.name);
    }
  }
}

const Entry& Checkpoint::find(std::string_view name) const {
  const std::string_view stem =
      name.substr(0, name.size() - (name.ends_with(weight_suffix) ? weight_suffix.size() : 0));
  const std::string weight = fmt::format("{}{}", name, weight_suffix);
  for (const std::string_view spelling : {name, stem, std::string_view(weight)}) {
    if (const auto found = by_name_.find(spelling); found != by_name_.end()) return *found->second;
  }
  const Entry* nearest = nearest_layer(entries_, stem);
  fail(NYBBLE_NOT_FOUND, "{} has no layer '{}'; {}", path_, name,
       nearest != nullptr ? fmt::format("the nearest name is '{}'", nearest->name) : "it has none that nybble reads");
}

const Entry& Checkpoint::find_layer(std::string_view name) const {
  const Entry& entry = find(name);
  if (entry.problem) throw Error(*entry.problem);
  if (entry.kind() == NYBBLE_ENTRY_DENSE) {
    throw about(entry.name, Error(NYBBLE_UNSUPPORTED, "it is a dense " + entry.layer.format + " tensor"));
  }
  return entry;
}

QuantizedMatrix Checkpoint::read_layer(std::string_view name, const Threads& threads) const {
  const Entry& entry = find_layer(name);
  try {
    return entry.layer.read(threads);
  } catch (const Error& error) {
    throw about(entry.name, error);
  }
}

void Checkpoint::read_bias(std::string_view name, const View& bias) const {
  const Entry& entry = find_layer(name);
  if (entry.bias == nullptr) fail(NYBBLE_NOT_FOUND, "layer '{}' has no bias", entry.name);
  require_shape("the bias's view", bias, 1, entry.layer.shape[0]);
  const DType stored_type = entry.bias->float_type().value();
  for (int64_t i = 0; i < bias.columns; ++i) store(bias.dtype, bias.data, i, load(stored_type, entry.bias->data, i));
}

}  // namespace nybble::impl::formats
