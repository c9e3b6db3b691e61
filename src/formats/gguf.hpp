#pragma once

#include "formats/tensor.hpp"

namespace nybble::impl::formats {

bool is_gguf(const MappedFile& file);

// The tensors of a GGUF file of version 2 or 3.
Tensors read_gguf(const std::shared_ptr<const MappedFile>& file);

}  // namespace nybble::impl::formats
