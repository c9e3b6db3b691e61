#pragma once

#include <span>
#include <string_view>

#include "core/matrix.hpp"

namespace nybble::impl::formats {

// From rows of blocks that lie in memory, and not in a checkpoint.
QuantizedMatrix read_gguf_blocks(std::string_view type_name, std::span<const uint8_t> blocks, int64_t n, int64_t k,
                                 const Threads& threads);

// Of those that have more than 4 bits.
bool is_wide_gguf_type(std::string_view type_name);

}  // namespace nybble::impl::formats
