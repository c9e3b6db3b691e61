#include "quantize/compressed_tensors.hpp"

#include <algorithm>
#include <array>
#include <fstream>
#include <iterator>

#include "json.hpp"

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

// The commonest group size is for the class Linear. A module's own name outranks that.
Json config_groups(const Selection& selection, bool zero_points) {
  std::map<int64_t, std::vector<std::string>, std::greater<>> targets;
  for (const SelectedLayer& layer : selection.layers) targets[layer.group_size].push_back(layer.stem);
  std::ranges::max_element(targets, {}, [](const auto& group) { return group.second.size(); })->second = {"Linear"};

  Json groups = Json::object();
  for (const auto& [group_size, names] : targets) {
    const std::string key = fmt::format("group_{}", groups.size());
    groups[key] = {{"targets", names},
                   {"weights",
                    {{"num_bits", 4},
                     {"type", "int"},
                     {"symmetric", !zero_points},
                     {"strategy", "group"},
                     {"group_size", group_size}}}};
  }
  return groups;
}

Json quantization_config(const Selection& selection, bool zero_points) {
  // A head that is tied to the embedding has no tensor, but is a Linear all the same.
  std::vector<std::string> ignored{"lm_head"};
  for (const KeptMatrix& matrix : selection.kept_matrices) {
    if (matrix.stem != ignored[0]) ignored.push_back(matrix.stem);
  }
  return {{"quant_method", "compressed-tensors"},
          {"format", "pack-quantized"},
          {"quantization_status", "compressed"},
          {"config_groups", config_groups(selection, zero_points)},
          {"ignore", ignored}};
}

}  // namespace

std::vector<SafetensorsWriter::Record> records_of(const Selection& selection, bool zero_points) {
  std::vector<SafetensorsWriter::Record> records;
  for (const Entry& entry : selection.copied) records.push_back({entry.name, entry.format, entry.shape, entry.bytes});
  for (const SelectedLayer& layer : selection.layers) {
    const auto add = [&](const char* part, const std::string& type, int64_t rows, int64_t columns, size_t size) {
      records.push_back({layer.stem + part, type, {rows, columns}, rows * columns * size});
    };
    const int64_t n = layer.weight.n();
    const int64_t groups = layer.weight.k() / layer.group_size;
    add(".weight_packed", "I32", n, words_for(layer.weight.k()), 4);
    add(".weight_scale", layer.weight.format, n, groups, size_of(layer.dtype));
    if (zero_points) add(".weight_zero_point", "I32", words_for(n), groups, 4);
    records.push_back({layer.stem + ".weight_shape", "I64", {2}, 16});
  }
  return records;
}

// The format's signed values plus 8 are nybble's unsigned codes, in the same order.
void write_layer(const std::string& stem, const QuantizedMatrix& matrix, SafetensorsWriter& file) {
  const Arrays arrays = matrix.arrays();
  file.write(stem + ".weight_packed", arrays.codes);
  file.write(stem + ".weight_scale", arrays.scales);
  if (arrays.zeros != nullptr) file.write(stem + ".weight_zero_point", zeros_along_n(arrays).data());
  file.write(stem + ".weight_shape", std::array{arrays.n, arrays.k}.data());
}

// Spliced as text, since parsing would lose the NaN and Infinity that Python writes. Opening the model has shown it to
// be one JSON object.
std::string config_text(const std::filesystem::path& original, const Selection& selection, bool zero_points) {
  std::string ours = Json{{"quantization_config", quantization_config(selection, zero_points)}}.dump(2) + "\n";
  std::ifstream file(original, std::ios::binary);
  std::string theirs(std::istreambuf_iterator<char>(file), {});
  if (theirs.find('"') == std::string::npos) return ours;
  theirs.erase(0, theirs.find('{'));
  theirs.erase(theirs.find_last_not_of(" \t\r\n", theirs.rfind('}') - 1) + 1);
  return theirs + "," + ours.substr(1);
}

}  // namespace nybble::cli
