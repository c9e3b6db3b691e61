// From a path to tensors: which files make up a model, and in which container.
#pragma once

#include <filesystem>

#include "formats/config.hpp"
#include "formats/tensor.hpp"

namespace nybble::impl::formats {

struct Model {
  Tensors tensors;
  Config config = {};
};

// `path` is a folder, a safetensors file or a GGUF file. A shard or a part stands for its whole model, since a
// layer may go on in the next one.
Model open_model(const std::filesystem::path& path);

}  // namespace nybble::impl::formats
