#pragma once

#include <gtest/gtest.h>
#include <nybble/checkpoint.hpp>

#include <array>
#include <cmath>
#include <initializer_list>
#include <random>
#include <string_view>

#include "support/model_files.hpp"
#include "support/temporary_folder.hpp"

namespace nybble::test {

using Words = std::initializer_list<std::string_view>;

inline std::vector<float> weights_of(const QuantizedMatrix& matrix) {
  std::vector<float> weights(matrix.n() * matrix.k());
  matrix.dequantize({weights.data(), DType::f32, matrix.n(), matrix.k()});
  return weights;
}

inline std::vector<float> tensor_values(const Checkpoint& checkpoint, const std::string& name, int64_t rows,
                                        int64_t columns) {
  std::vector<float> values(rows * columns);
  checkpoint.read_tensor(name, {values.data(), DType::f32, rows, columns});
  return values;
}

inline testing::AssertionResult holds(const Checkpoint& checkpoint, const std::string& name, const TestLayer& layer) {
  const Entry entry = checkpoint.find(name);
  if (entry.kind != EntryKind::layer) return testing::AssertionFailure() << name << " is no layer: " << entry.problem;
  if (entry.shape != std::vector{layer.n, layer.k}) return testing::AssertionFailure() << name << " has another shape";
  if (weights_of(checkpoint.layer(name)) != layer.weights()) return testing::AssertionFailure() << "weights differ";
  return testing::AssertionSuccess();
}

// The call fails with this status, and a message that has all these words.
template <class Call>
testing::AssertionResult fails(const Call& call, nybble_status status, Words words) {
  try {
    call();
  } catch (const Error& error) {
    const std::string_view message = error.what();
    if (error.status() != status) return testing::AssertionFailure() << "status " << error.status() << ": " << message;
    for (const std::string_view word : words) {
      if (message.find(word) == std::string::npos) return testing::AssertionFailure() << word << " not in: " << message;
    }
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "it succeeded";
}

inline testing::AssertionResult refuses_file(const std::filesystem::path& path, nybble_status status, Words words) {
  return fails([&] { return Checkpoint(path); }, status, words);
}

inline testing::AssertionResult refuses_layer(const Checkpoint& checkpoint, const std::string& name,
                                              nybble_status status, Words words) {
  return fails([&] { return checkpoint.layer(name); }, status, words);
}

inline TestTensor blank_tensor(const std::string& name, const std::string& type, const std::vector<int64_t>& shape,
                               size_t bytes) {
  return {name, type, shape, std::string(bytes, '\0')};
}

inline TestTensor blank_words(const std::string& name, int64_t rows, int64_t columns) {
  return blank_tensor(name, "I32", {rows, columns}, 4 * rows * columns);
}

inline TestTensor blank_halves(const std::string& name, int64_t rows, int64_t columns) {
  return blank_tensor(name, "F16", {rows, columns}, 2 * rows * columns);
}

inline std::string random_bytes(size_t count, unsigned seed = 1) {
  std::mt19937 random(seed);
  std::string bytes(count, '\0');
  for (char& byte : bytes) byte = static_cast<char>(random());
  return bytes;
}

// The low nibble of a byte comes first.
inline int nibble_at(std::string_view bytes, int64_t index) {
  return static_cast<uint8_t>(bytes.at(index / 2)) >> index % 2 * 4 & 15;
}

inline float e2m1(int code) {
  constexpr std::array<float, 8> magnitudes{0, 0.5, 1, 1.5, 2, 3, 4, 6};
  return code < 8 ? magnitudes.at(code) : -magnitudes.at(code - 8);
}

// Of a positive, normal number.
inline float e4m3(int byte) { return std::ldexp(static_cast<float>(8 + byte % 8), byte / 8 - 10); }

// The files name this writer, and nothing about them is doubtful.
inline testing::AssertionResult is_by(const Checkpoint& checkpoint, std::string_view writer) {
  const CheckpointInfo info = checkpoint.info();
  if (info.writer != writer) return testing::AssertionFailure() << "the writer is '" << info.writer << "'";
  if (!info.problem.empty()) return testing::AssertionFailure() << info.problem;
  if (!info.warnings.empty()) return testing::AssertionFailure() << info.warnings[0];
  return testing::AssertionSuccess();
}

inline testing::AssertionResult warns_once(const Checkpoint& checkpoint, Words words) {
  const std::vector<std::string> warnings = checkpoint.info().warnings;
  if (warnings.size() != 1) return testing::AssertionFailure() << "it has " << warnings.size() << " warnings";
  for (const std::string_view word : words) {
    const size_t first = warnings[0].find(word);
    if (first == std::string::npos || first != warnings[0].rfind(word)) {
      return testing::AssertionFailure() << word << " is not once in: " << warnings[0];
    }
  }
  return testing::AssertionSuccess();
}

class FilesTest : public testing::Test {
 protected:
  Checkpoint gguf(const TestTensors& tensors, const GgufOptions& options = {}) {
    return Checkpoint(folder.write(new_name() + ".gguf", gguf_file(tensors, options)));
  }

  // An empty `config` means no such file.
  Checkpoint model(const TestTensors& tensors, const std::string& config = "",
                   const std::string& config_name = "config.json") {
    const std::filesystem::path name = new_name();
    if (!config.empty()) folder.write(name / config_name, config);
    return Checkpoint(folder.write(name / "model.safetensors", safetensors_file(tensors)).parent_path());
  }

  Checkpoint file(const TestTensors& tensors, const TestMetadata& metadata) {
    return Checkpoint(folder.write(new_name() + ".safetensors", safetensors_file(tensors, metadata)));
  }

  // `settings` are what goes between the braces of its quantization_config.
  Checkpoint configured(const TestTensors& tensors, const std::string& settings) {
    return model(tensors, R"({"quantization_config": {)" + settings + "}}");
  }

  TemporaryFolder folder;

 private:
  // A checkpoint's files must not change while it is open.
  std::string new_name() { return std::to_string(++written_); }

  int written_ = 0;
};

}  // namespace nybble::test
