// Writers of small checkpoints, one nibble at a time and sharing no code with the readers.
//
//   const TestLayer layer = random_layer({.n = 16, .k = 64, .group_size = 32});
//   folder.write("model.gguf", gguf_file({q4_0_tensor("blk.0.ffn_up.weight", layer)}));
//   folder.write("model.safetensors", safetensors_file(gptq_tensors("up_proj", layer)));
#pragma once

#include <nybble/types.hpp>

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace nybble::test {

template <class Value>
std::string bytes_of(const Value& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

template <class Value>
std::string bytes_of(const std::vector<Value>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(Value)};
}

struct TestTensor {
  std::string name;
  std::string type;            // "F16", "Q4_0"; for GGUF also a number, such as "31"
  std::vector<int64_t> shape;  // slowest dimension first
  std::string bytes;
};

using TestTensors = std::vector<TestTensor>;

TestTensors operator+(TestTensors first, const TestTensors& second);

TestTensor float_tensor(const std::string& name, const std::vector<int64_t>& shape, const std::vector<float>& values,
                        DType type = DType::f32);

using TestMetadata = std::map<std::string, std::string>;

std::string safetensors_file(const TestTensors& tensors, const TestMetadata& metadata = {});

struct GgufOptions {
  uint32_t version = 3;
  uint32_t alignment = 32;
  std::vector<std::string> settings = {};  // each a key, a type and a value, as bytes
};

std::string gguf_string(const std::string& text);
std::string gguf_file(const TestTensors& tensors, const GgufOptions& options = {});

struct LayerOptions {
  int64_t n = 16;
  int64_t k = 64;
  int64_t group_size = 32;
  bool zero_points = false;  // from 1 to 15, which every format can hold; otherwise 8
  bool act_order = false;
  DType scale_type = DType::f16;
  unsigned seed = 1;
};

// A layer as plain numbers.
struct TestLayer : LayerOptions {
  int64_t groups() const { return (k + group_size - 1) / group_size; }
  std::vector<float> weights() const;  // [n, k]

  std::vector<int> codes;            // [n, k]
  std::vector<int> zeros;            // [n, groups]
  std::vector<float> scales;         // [n, groups], exact in every scale type
  std::vector<int32_t> group_index;  // [k]
};

TestLayer random_layer(const LayerOptions& options = {});

// How the zero points are stored. The two writers of version 1 differ only where one is 0.
enum class GptqWriter { v1_gptqmodel, v1_autogptq, v2 };

// Needs groups of 32, f16 scales, and neither zero points nor act-order.
TestTensor q4_0_tensor(const std::string& name, const TestLayer& layer);

// qweight, qzeros, scales and, for GPTQ, g_idx, in that order.
TestTensors gptq_tensors(const std::string& stem, const TestLayer& layer, GptqWriter writer = GptqWriter::v1_gptqmodel);
TestTensors awq_tensors(const std::string& stem, const TestLayer& layer);

struct QuarkOptions {
  bool is_signed = false;
  bool ascending = false;  // its pack_method "order"
  bool own_names = false;  // weight, weight_zero_point and weight_scale
};

TestTensors quark_tensors(const std::string& stem, const TestLayer& layer, const QuarkOptions& options);

// weight_packed, weight_scale, weight_shape and then, if the layer has them, weight_zero_point and weight_g_idx.
TestTensors compressed_tensors(const std::string& stem, const TestLayer& layer);

// [rows, groups] bytes in the order of cuBLAS's tiles of 128 by 4, padded with zeros.
std::string in_tiles(const std::string& scales, int64_t rows, int64_t groups);

// The text of a config.json.
std::string gptq_config(const TestLayer& layer, GptqWriter writer = GptqWriter::v1_gptqmodel);
std::string awq_config(const TestLayer& layer);

}  // namespace nybble::test
