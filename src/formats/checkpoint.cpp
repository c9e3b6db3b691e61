#include "formats/checkpoint.hpp"

#include <algorithm>
#include <array>

#include "formats/dense.hpp"
#include "formats/names.hpp"

namespace nybble::impl::formats {
namespace {

// The first to recognize a module has it.
constexpr std::array packings{recognize_gguf,         recognize_torchao,
                              recognize_comfy,        recognize_awq,
                              recognize_gptq,         recognize_compressed_tensors,
                              recognize_bitsandbytes, recognize_quark_integers,
                              recognize_modelopt,     recognize_gpt_oss,
                              recognize_mlx,          recognize_bytes,
                              recognize_other};

constexpr const char* supported =
    "; nybble multiplies 4-bit GPTQ, AWQ (gemm), compressed-tensors, AutoRound, Quark, bitsandbytes, MLX, torchao, "
    "gpt-oss, and ModelOpt's and ComfyUI's FP4; 8-bit GPTQ, compressed-tensors and MLX, 5- and 6-bit MLX, and FP8; and "
    "GGUF's Q4_0, Q4_1, Q4_K, IQ4_NL, IQ4_XS, MXFP4, NVFP4, Q5_0, Q5_1, Q5_K, Q6_K and Q8_0";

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
std::optional<Entry> layer_entry(const Module& module, const Writer& writer) {
  const std::string& stem = module.stem;
  Entry entry{.name = stem};
  try {
    if (std::ranges::any_of(packings, [&](auto recognize) { return recognize(module, writer, entry.layer); })) {
      const Shape outputs(entry.layer.shape.begin(), entry.layer.shape.end() - 1);
      if (module.find("bias") != nullptr) entry.bias = &module.get_floats("bias", outputs);
    } else if (!writer.problem || !may_be_quantized(module)) {
      return {};
    }
  } catch (const Error& error) {
    entry.problem = about(stem, error);
  }
  if (writer.problem) entry.problem = about(stem, *writer.problem);
  // A damaged tensor is the cause of whatever else looks wrong.
  for (const auto& [part, tensor] : module.parts) {
    if (tensor->problem) entry.problem = about(stem, *tensor->problem);
    if (part != "bias") entry.bytes += tensor->bytes;
  }
  if (entry.problem) entry.bias = nullptr;
  const Tensor* weight = module.find("weight");
  if (!entry.problem && weight != nullptr && weight->in_blocks && reads_as_numbers(*weight)) entry.dense = weight;
  return entry;
}

// What a tensor outside the quantized layers does to the model, if its quantizer added it. No model has a place for it.
const char* effect_of_stray(const Module& module, std::string_view part, const Writer& writer) {
  if (part.ends_with("pre_quant_scale")) return "the input of its module must be multiplied by it";
  if (part == "input_rotation") return "the input of its module must be rotated by it";
  if (part == "scales" && module.parts.size() == 1 && writer.may_scale_activations) {
    return "the output of its activation must be divided by it";
  }
  return nullptr;
}

Entry tensor_entry(const Tensor& tensor, const char* effect) {
  Entry entry{.name = tensor.name,
              .layer = {.format = tensor.type, .shape = tensor.shape},
              .bytes = tensor.bytes,
              .dense = tensor.problem ? nullptr : &tensor,
              .problem = tensor.problem ? std::optional(about(tensor.name, *tensor.problem)) : std::nullopt};
  if (effect != nullptr && !entry.problem) {
    entry.problem =
        Error(NYBBLE_UNSUPPORTED,
              fmt::format("tensor '{}' belongs to no quantized layer, but changes the model's arithmetic: {}",
                          tensor.name, effect));
  }
  return entry;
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

Checkpoint::Checkpoint(const std::filesystem::path& path)
    : path_(path.string()), model_(open_model(path)), writer_(identify_writer(model_)) {
  for (const Module& module : modules_of(model_.tensors)) {
    if (auto entry = layer_entry(module, writer_)) {
      // An engine may take GGUF's wider types for plain tensors, and then their biases too.
      if (entry->dense != nullptr && entry->bias != nullptr) entries_.push_back(tensor_entry(*entry->bias, nullptr));
      entries_.push_back(std::move(*entry));
    } else {
      for (const auto& [part, tensor] : module.parts) {
        entries_.push_back(tensor_entry(*tensor, effect_of_stray(module, part, writer_)));
      }
    }
  }
  std::ranges::sort(entries_, in_natural_order, &Entry::name);
  for (const Entry& entry : entries_) {
    if (!by_name_.emplace(entry.name, &entry).second) {
      fail(NYBBLE_BAD_FILE, "{} has both a layer and a tensor named '{}'", path_, entry.name);
    }
  }
  gather_warnings();
}

// An engine that asks for tensors by name would meet none of these.
void Checkpoint::gather_warnings() {
  const bool has_no_layer = std::ranges::all_of(entries_, &Entry::dense);
  // Exporters to ONNX leave a quantize_config.json of their own beside plain weights.
  if (writer_.warning && !(has_no_layer && writer_.name.empty())) warnings_.push_back(*writer_.warning);
  if (writer_.problem && has_no_layer) warnings_.emplace_back(writer_.problem->what());
  const auto is_stray = [](const Entry& entry) { return entry.dense != nullptr && entry.problem; };
  if (const auto first = std::ranges::find_if(entries_, is_stray); first != entries_.end()) {
    const auto others = std::ranges::count_if(entries_, is_stray) - 1;
    warnings_.push_back(first->problem->what() + (others > 0 ? fmt::format(" (and {} more like it)", others) : ""));
  }
  for (const std::string& warning : warnings_) warning_texts_.push_back(warning.c_str());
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

const Tensor* Checkpoint::find_dense(std::string_view exact_name) const {
  const auto found = by_name_.find(exact_name);
  return found != by_name_.end() ? found->second->dense : nullptr;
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
  if (entry.problem && entry.dense == nullptr) throw Error(*entry.problem);
  require(entry.dense != nullptr, "'{}' is a quantized layer; read it as a matrix, and dequantize that", entry.name);
  read_dense(*entry.dense, values, threads);
}

const char* Checkpoint::warning(std::string_view name) const {
  const Entry& entry = find_layer(name);
  return entry.layer.warning ? reading(entry, entry.layer.warning) : nullptr;
}

}  // namespace nybble::impl::formats
