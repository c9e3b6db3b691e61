#pragma once

#include "formats/tensor.hpp"

namespace nybble::impl::formats {

// The tensors of one file. Its metadata is added to `metadata`, if there is one.
Tensors read_safetensors(const std::shared_ptr<const MappedFile>& file, Metadata* metadata = nullptr);

// For each tensor of a sharded model, its file: a path that stays within the index's folder.
using ShardIndex = std::map<std::string, std::string, std::less<>>;
ShardIndex read_shard_index(const MappedFile& file);

}  // namespace nybble::impl::formats
