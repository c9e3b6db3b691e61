#pragma once

#include "formats/tensor.hpp"

namespace nybble::impl::formats {

bool is_gguf(const MappedFile& file);

struct GgufFile {
  Tensors tensors;
  Metadata metadata;  // its keys, without their values
  int part = 0;       // of a split model
  int parts = 1;
};

// Of version 2 or 3.
GgufFile read_gguf(const std::shared_ptr<const MappedFile>& file);

}  // namespace nybble::impl::formats
