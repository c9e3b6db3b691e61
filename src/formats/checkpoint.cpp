#include "formats/checkpoint.hpp"

#include <algorithm>
#include <array>

#include "formats/dense.hpp"
#include "formats/names.hpp"

namespace nybble::impl::formats {
namespace {

// The first to recognize a module has it.
constexpr std::array packings{
    recognize_gguf,         recognize_awq,      recognize_gptq,    recognize_compressed_tensors,
    recognize_bitsandbytes, recognize_modelopt, recognize_gpt_oss, recognize_mlx,
    recognize_other};

constexpr const char* supported =
    "; nybble multiplies 4-bit GPTQ, AWQ (gemm), compressed-tensors, bitsandbytes, MLX, ModelOpt NVFP4, gpt-oss, and "
    "GGUF's Q4_0, Q4_1, Q4_K, IQ4_NL, IQ4_XS, MXFP4 and NVFP4";

constexpr std::string_view weight_suffix = ".weight";

Error about(std::string_view name, const Error& error) {
  std::string message = fmt::format("cannot read '{}': {}", name, error.what());
  if (error.status() == NYBBLE_UNSUPPORTED) message += supported;
  // What the core takes for a caller's mistake is here the file's.
  return {error.status() == NYBBLE_INVALID_ARGUMENT ? nybble_status{NYBBLE_BAD_FILE} : error.status(), message};
}

// Names the entry in whatever `read` throws.
template <class Read>
auto reading(const Entry& entry, const Read& read) {
  try {
    return read();
  } catch (const Error& error) {
    throw about(entry.name, error);
  }
}

// Nothing, if the module is not quantized.
std::optional<Entry> layer_entry(const Module& module, const Config& config) {
  const std::string& stem = module.stem;
  Entry entry{.name = stem};
  try {
    if (std::ranges::none_of(packings, [&](auto recognize) { return recognize(module, config, entry.layer); })) {
      return {};
    }
    const Shape outputs(entry.layer.shape.begin(), entry.layer.shape.end() - 1);
    if (module.find("bias") != nullptr) entry.bias = &module.get_floats("bias", outputs);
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
          .dense = tensor.problem ? nullptr : &tensor,
          .problem = tensor.problem ? std::optional(about(tensor.name, *tensor.problem)) : std::nullopt};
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
  for (const Module& module : modules_of(model_.tensors)) {
    if (auto entry = layer_entry(module, model_.config)) {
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

QuantizedMatrix Checkpoint::read_layer(std::string_view name, std::optional<int64_t> expert,
                                       const Threads& threads) const {
  const Entry& entry = find_layer(name);
  const int64_t experts = entry.layer.experts();
  require(expert || experts == 1, "'{}' is a stack of {} experts; say which one to read", entry.name, experts);
  const int64_t index = expert.value_or(0);
  require(index >= 0 && index < experts, "'{}' has no expert {}; they run from 0 to {}", entry.name, index,
          experts - 1);
  return reading(entry, [&] {
    QuantizedMatrix matrix = entry.layer.read(index, threads);
    matrix.normalize();
    return matrix;
  });
}

void Checkpoint::read_bias(std::string_view name, const View& bias) const {
  const Entry& entry = find_layer(name);
  if (entry.bias == nullptr) fail(NYBBLE_NOT_FOUND, "layer '{}' has no bias", entry.name);
  read_dense(*entry.bias, bias, {.count = 1});
}

void Checkpoint::read_tensor(std::string_view name, const View& values, const Threads& threads) const {
  const Entry& entry = find(name);
  if (entry.problem) throw Error(*entry.problem);
  require(entry.dense != nullptr, "'{}' is a 4-bit layer; read it as a matrix, and dequantize that", entry.name);
  read_dense(*entry.dense, values, threads);
}

const char* Checkpoint::warning(std::string_view name) const {
  const Entry& entry = find_layer(name);
  return entry.layer.warning ? reading(entry, entry.layer.warning) : nullptr;
}

}  // namespace nybble::impl::formats
