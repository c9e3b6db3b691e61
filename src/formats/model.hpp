// From a path to tensors: which files make up a model, and in which container.
#pragma once

#include <filesystem>

#include "formats/config.hpp"
#include "formats/tensor.hpp"

namespace nybble::impl::formats {

struct Model {
  // Whether a module has this name and holds weights, and is not just the parent of others.
  bool has_layer(const std::string& name) const;

  // Whether any module has a tensor of this name, such as "qweight".
  bool has_part(std::string_view part) const;

  std::vector<std::string_view> metadata_under(const std::string& key) const;

  Tensors tensors = {};
  Metadata metadata = {};
  Config config = {};
  bool is_gguf = false;
};

// `path` is a folder, a safetensors file or a GGUF file. A shard or a part stands for its whole model, since a
// layer may go on in the next one.
Model open_model(const std::filesystem::path& path);

}  // namespace nybble::impl::formats
