#include "support/model_files.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <map>
#include <random>

namespace nybble::test {
namespace {

int64_t words_for(int64_t nibbles) { return (nibbles + 7) / 8; }

void pad(std::string& bytes, size_t alignment) { bytes.resize((bytes.size() + alignment - 1) / alignment * alignment); }

std::string json_string(const std::string& text) {
  std::string quoted = "\"";
  for (const unsigned char letter : text) {
    const bool plain = letter >= ' ' && letter != '"' && letter != '\\';
    quoted += plain ? std::string(1, static_cast<char>(letter)) : fmt::format("\\u{:04x}", letter);
  }
  return quoted + '"';
}

uint32_t gguf_type(const std::string& name) {
  const std::map<std::string, uint32_t> ids{{"F32", 0},     {"F16", 1},   {"Q4_0", 2},   {"Q4_1", 3},
                                            {"Q5_0", 6},    {"Q5_1", 7},  {"Q8_0", 8},   {"Q3_K", 11},
                                            {"Q4_K", 12},   {"Q5_K", 13}, {"Q6_K", 14},  {"IQ4_NL", 20},
                                            {"IQ4_XS", 23}, {"BF16", 30}, {"MXFP4", 39}, {"NVFP4", 40}};
  return ids.contains(name) ? ids.at(name) : std::stoul(name);
}

// [groups, n], as GPTQ and AWQ have them.
TestTensor scales_tensor(const std::string& stem, const TestLayer& layer) {
  std::vector<float> scales;
  for (int64_t group = 0; group < layer.groups(); ++group) {
    for (int64_t row = 0; row < layer.n; ++row) scales.push_back(layer.scales[row * layer.groups() + group]);
  }
  return float_tensor(stem + ".scales", {layer.groups(), layer.n}, scales, layer.scale_type);
}

// From [n, columns] values to [columns, n / 8] words.
TestTensor awq_words(const std::string& name, const std::vector<int>& values, int64_t n, int64_t columns,
                     const QuarkOptions& options) {
  constexpr std::array nibble_of_output{0, 4, 1, 5, 2, 6, 3, 7};
  std::vector<uint32_t> words(columns * words_for(n));
  for (int64_t row = 0; row < n; ++row) {
    for (int64_t column = 0; column < columns; ++column) {
      const uint32_t value = (values[row * columns + column] - (options.is_signed ? 8 : 0)) & 15;
      words[column * words_for(n) + row / 8] |= value << 4 * (options.ascending ? row % 8 : nibble_of_output[row % 8]);
    }
  }
  return {name, "I32", {columns, words_for(n)}, bytes_of(words)};
}

}  // namespace

TestTensors operator+(TestTensors first, const TestTensors& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

TestTensor float_tensor(const std::string& name, const std::vector<int64_t>& shape, const std::vector<float>& values,
                        DType type) {
  std::vector<char> bytes(values.size() * size_of(type));
  convert({values.data(), DType::f32, 1, std::ssize(values)}, {bytes.data(), type, 1, std::ssize(values)});
  return {name, type == DType::f32 ? "F32" : type == DType::f16 ? "F16" : "BF16", shape, bytes_of(bytes)};
}

// The header is not padded, so that the data lies at any alignment.
std::string safetensors_file(const TestTensors& tensors, const TestMetadata& metadata) {
  std::string header = R"({"__metadata__":{"format":"pt")";
  for (const auto& [key, text] : metadata) header += fmt::format(",{}:{}", json_string(key), json_string(text));
  header += '}';
  std::string data;
  for (const TestTensor& tensor : tensors) {
    header += fmt::format(R"(,{}:{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})", json_string(tensor.name),
                          tensor.type, fmt::join(tensor.shape, ","), data.size(), data.size() + tensor.bytes.size());
    data += tensor.bytes;
  }
  header += '}';
  return bytes_of<uint64_t>(header.size()) + header + data;
}

std::string gguf_string(const std::string& text) { return bytes_of<uint64_t>(text.size()) + text; }

std::string gguf_file(const TestTensors& tensors, const GgufOptions& options) {
  std::vector<std::string> settings = options.settings;
  if (options.alignment != 32) {
    settings.push_back(gguf_string("general.alignment") + bytes_of<uint32_t>(4) + bytes_of(options.alignment));
  }
  std::string header =
      "GGUF" + bytes_of(options.version) + bytes_of<uint64_t>(tensors.size()) + bytes_of<uint64_t>(settings.size());
  for (const std::string& setting : settings) header += setting;

  std::string data;
  for (const TestTensor& tensor : tensors) {
    pad(data, options.alignment);
    header += gguf_string(tensor.name) + bytes_of<uint32_t>(tensor.shape.size());
    header += bytes_of(std::vector<int64_t>(tensor.shape.rbegin(), tensor.shape.rend()));
    header += bytes_of(gguf_type(tensor.type)) + bytes_of<uint64_t>(data.size());
    data += tensor.bytes;
  }
  pad(header, options.alignment);
  return header + data;
}

std::vector<float> TestLayer::weights() const {
  std::vector<float> values;
  for (int64_t row = 0; row < n; ++row) {
    for (int64_t input = 0; input < k; ++input) {
      const int64_t group = row * groups() + group_index[input];
      values.push_back(scales[group] * static_cast<float>(codes[row * k + input] - zeros[group]));
    }
  }
  return values;
}

TestLayer random_layer(const LayerOptions& options) {
  std::mt19937 random(options.seed);
  const auto between = [&random](int low, int high) { return std::uniform_int_distribution(low, high)(random); };
  TestLayer layer{options, {}, {}, {}, {}};
  for (int64_t i = 0; i < layer.n * layer.k; ++i) layer.codes.push_back(between(0, 15));
  for (int64_t i = 0; i < layer.n * layer.groups(); ++i) {
    layer.zeros.push_back(layer.zero_points ? between(1, 15) : 8);
    layer.scales.push_back(static_cast<float>(between(-127, 127)) / 4096);
  }
  for (int64_t input = 0; input < layer.k; ++input) {
    layer.group_index.push_back(static_cast<int32_t>(input / layer.group_size));
  }
  if (layer.act_order) std::shuffle(layer.group_index.begin(), layer.group_index.end(), random);
  return layer;
}

TestTensor q4_0_tensor(const std::string& name, const TestLayer& layer) {
  std::string bytes;
  for (size_t block = 0; block < layer.scales.size(); ++block) {
    bytes += float_tensor("", {1}, {layer.scales[block]}, DType::f16).bytes;
    const int* codes = &layer.codes[32 * block];
    for (int i = 0; i < 16; ++i) bytes += static_cast<char>(codes[i] | codes[i + 16] << 4);
  }
  return {name, "Q4_0", {layer.n, layer.k}, bytes};
}

TestTensors gptq_tensors(const std::string& stem, const TestLayer& layer, GptqWriter writer) {
  std::vector<uint32_t> codes(words_for(layer.k) * layer.n);
  std::vector<uint32_t> zeros(layer.groups() * words_for(layer.n));
  for (int64_t row = 0; row < layer.n; ++row) {
    for (int64_t input = 0; input < layer.k; ++input) {
      codes[input / 8 * layer.n + row] |= static_cast<uint32_t>(layer.codes[row * layer.k + input]) << 4 * (input % 8);
    }
    for (int64_t group = 0; group < layer.groups(); ++group) {
      const uint32_t zero = layer.zeros[row * layer.groups() + group];
      const int64_t shift = 4 * (row % 8);
      uint32_t& word = zeros[group * words_for(layer.n) + row / 8];
      switch (writer) {
        case GptqWriter::v1_gptqmodel: word += (zero - 1) << shift; break;
        case GptqWriter::v1_autogptq: word |= (zero - 1) << shift; break;
        case GptqWriter::v2: word |= zero << shift; break;
      }
    }
  }
  return {{stem + ".qweight", "I32", {words_for(layer.k), layer.n}, bytes_of(codes)},
          {stem + ".qzeros", "I32", {layer.groups(), words_for(layer.n)}, bytes_of(zeros)},
          scales_tensor(stem, layer),
          {stem + ".g_idx", "I32", {layer.k}, bytes_of(layer.group_index)}};
}

TestTensors awq_tensors(const std::string& stem, const TestLayer& layer) { return quark_tensors(stem, layer, {}); }

TestTensors quark_tensors(const std::string& stem, const TestLayer& layer, const QuarkOptions& options) {
  const bool own = options.own_names;
  TestTensors tensors{
      awq_words(stem + (own ? ".weight" : ".qweight"), layer.codes, layer.n, layer.k, options),
      awq_words(stem + (own ? ".weight_zero_point" : ".qzeros"), layer.zeros, layer.n, layer.groups(), options),
      scales_tensor(stem, layer)};
  if (own) tensors[2].name = stem + ".weight_scale";
  return tensors;
}

TestTensors compressed_tensors(const std::string& stem, const TestLayer& layer) {
  std::vector<uint32_t> codes(layer.n * words_for(layer.k));
  std::vector<uint32_t> zeros(words_for(layer.n) * layer.groups());
  for (int64_t row = 0; row < layer.n; ++row) {
    for (int64_t input = 0; input < layer.k; ++input) {
      codes[row * words_for(layer.k) + input / 8] |= static_cast<uint32_t>(layer.codes[row * layer.k + input])
                                                     << 4 * (input % 8);
    }
    for (int64_t group = 0; group < layer.groups(); ++group) {
      zeros[row / 8 * layer.groups() + group] |= static_cast<uint32_t>(layer.zeros[row * layer.groups() + group])
                                                 << 4 * (row % 8);
    }
  }
  TestTensors tensors{{stem + ".weight_packed", "I32", {layer.n, words_for(layer.k)}, bytes_of(codes)},
                      float_tensor(stem + ".weight_scale", {layer.n, layer.groups()}, layer.scales, layer.scale_type),
                      {stem + ".weight_shape", "I64", {2}, bytes_of(std::array{layer.n, layer.k})}};
  if (layer.zero_points) {
    tensors.push_back({stem + ".weight_zero_point", "I32", {words_for(layer.n), layer.groups()}, bytes_of(zeros)});
  }
  if (layer.act_order) tensors.push_back({stem + ".weight_g_idx", "I32", {layer.k}, bytes_of(layer.group_index)});
  return tensors;
}

std::string in_tiles(const std::string& scales, int64_t rows, int64_t groups) {
  std::string tiles;
  for (int64_t top = 0; top < rows; top += 128) {
    for (int64_t left = 0; left < groups; left += 4) {
      for (int64_t place = 0; place < 512; ++place) {
        const int64_t row = top + place / 16 + place / 4 % 4 * 32;
        const int64_t group = left + place % 4;
        tiles += row < rows && group < groups ? scales[row * groups + group] : '\0';
      }
    }
  }
  return tiles;
}

std::string gptq_config(const TestLayer& layer, GptqWriter writer) {
  return fmt::format(R"({{"quantization_config": {{"quant_method": "gptq", "bits": 4, "group_size": {}, "sym": {}, )"
                     R"("desc_act": {}, "checkpoint_format": "{}", "meta": {{"quantizer": [{}]}}}}}})",
                     layer.groups() == 1 ? -1 : layer.group_size, !layer.zero_points, layer.act_order,
                     writer == GptqWriter::v2 ? "gptq_v2" : "gptq",
                     writer == GptqWriter::v1_autogptq ? "" : R"("gptqmodel:2.2.0")");
}

std::string awq_config(const TestLayer& layer) {
  return fmt::format(R"({{"quantization_config": {{"quant_method": "awq", "bits": 4, "group_size": {}, )"
                     R"("zero_point": true, "version": "gemm"}}}})",
                     layer.group_size);
}

}  // namespace nybble::test
