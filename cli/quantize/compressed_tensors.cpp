#include "quantize/compressed_tensors.hpp"

#include <array>
#include <regex>

#include "json.hpp"
#include "quantize/anatomy.hpp"

namespace nybble::cli {
namespace {

constexpr int64_t word_nibbles = 8;

int64_t words_for(int64_t nibbles) { return (nibbles + word_nibbles - 1) / word_nibbles; }

// [n / 8, groups] words, each with the zero points of eight rows.
std::vector<uint32_t> zeros_along_n(const Arrays& arrays) {
  std::vector<uint32_t> words(words_for(arrays.n) * arrays.groups);
  for (int64_t row = 0; row < arrays.n; ++row) {
    const uint8_t* zeros = arrays.zeros + row * ((arrays.groups + 1) / 2);
    for (int64_t group = 0; group < arrays.groups; ++group) {
      const uint32_t zero = zeros[group / 2] >> group % 2 * 4 & 15;
      words[row / word_nibbles * arrays.groups + group] |= zero << row % word_nibbles * 4;
    }
  }
  return words;
}

// A head that is tied to the embedding has no tensor, and so no name here, but is a Linear all the same.
std::vector<std::string> ignored_modules(const Selection& selection) {
  std::vector<std::string> ignored{"lm_head"};
  if (selection.has_layers) ignored.emplace_back(R"(re:(?!(.*\.)?\d+\.))");
  for (const KeptTensor& kept : selection.kept) {
    const std::string_view stem = stem_of(*kept.tensor);
    if (stem != kept.tensor->name && stem != ignored[0]) ignored.emplace_back(stem);
  }
  return ignored;
}

// With "dequantize", transformers turns each layer back as it reads it, and not at the first forward pass. Otherwise it
// builds the model without their `weight`, which many a model's own code needs, and goes by the modules' names, which
// need not be the file's.
Json quantization_config(const Selection& selection) {
  const Json weights{{"num_bits", 4},
                     {"type", "int"},
                     {"symmetric", !selection.zero_points},
                     {"strategy", "group"},
                     {"group_size", selection.group_size}};
  return {{"quant_method", "compressed-tensors"},
          {"format", "pack-quantized"},
          {"quantization_status", "compressed"},
          {"dequantize", selection.dequantize_on_load},
          {"config_groups", {{"group_0", {{"targets", {"Linear"}}, {"weights", weights}}}}},
          {"ignore", ignored_modules(selection)}};
}

}  // namespace

std::vector<SafetensorsWriter::Record> records_of(const Selection& selection) {
  std::vector<SafetensorsWriter::Record> records;
  for (const auto& [name, shape, parts] : selection.copied) {
    uint64_t bytes = 0;
    for (const Entry* part : parts) bytes += part->bytes;
    records.push_back({name, parts[0]->format, shape, bytes});
  }
  for (const SelectedLayer& layer : selection.layers) {
    const auto add = [&](const char* part, const std::string& type, std::vector<int64_t> shape, uint64_t bytes) {
      shape.insert(shape.begin(), layer.shape.begin(), layer.shape.end() - 2);
      for (const int64_t size : shape) bytes *= size;
      records.push_back({layer.stem + part, type, shape, bytes});
    };
    const int64_t groups = layer.k() / selection.group_size;
    add(".weight_packed", "I32", {layer.n(), words_for(layer.k())}, 4);
    add(".weight_scale", layer.source->format, {layer.n(), groups}, size_of(layer.dtype));
    if (selection.zero_points) add(".weight_zero_point", "I32", {words_for(layer.n()), groups}, 4);
    add(".weight_shape", "I64", {2}, 8);
  }
  return records;
}

// The format's signed values plus 8 are nybble's unsigned codes, in the same order.
void write_matrix(const SelectedLayer& layer, const QuantizedMatrix& matrix, SafetensorsWriter& file) {
  const Arrays arrays = matrix.arrays();
  const auto write = [&](const char* part, const void* data) {
    file.append_part(layer.stem + part, data, layer.experts());
  };
  write(".weight_packed", arrays.codes);
  write(".weight_scale", arrays.scales);
  if (arrays.zeros != nullptr) write(".weight_zero_point", zeros_along_n(arrays).data());
  write(".weight_shape", std::array{arrays.n, arrays.k}.data());
}

// Spliced as text, since parsing would lose the NaN and Infinity that Python writes. Opening the model has shown it to
// be one JSON object.
std::string config_text(std::string theirs, const Selection& selection) {
  Json settings{{"quantization_config", quantization_config(selection)}};
  if (theirs.find("\"transformers_weights\"") != std::string::npos)
    settings["transformers_weights"] = "model.safetensors";
  // Only transformers reads this key. It fails on a file that is missing, and its message names the file.
  if (selection.misleads_transformers) {
    settings["transformers_weights"] = "these-4-bit-experts-need-nybble.from_pretrained.safetensors";
    // AutoModelForCausalLM takes a multimodal model's settings from its text config alone.
    theirs = std::regex_replace(theirs, std::regex(R"("text_config"\s*:\s*\{(?=\s*"))"),
                                R"($&"transformers_weights": )" + settings["transformers_weights"].dump() + ",");
  }
  std::string ours = settings.dump(2) + "\n";
  if (theirs.find('"') == std::string::npos) return ours;
  theirs.erase(0, theirs.find('{'));
  theirs.erase(theirs.find_last_not_of(" \t\r\n", theirs.rfind('}') - 1) + 1);
  return theirs + "," + ours.substr(1);
}

}  // namespace nybble::cli
