// Between ggml's blocks and nybble's matrices.
#pragma once

#include <ggml.h>
#include <nybble/matrix.hpp>

namespace nybble::ggml {

bool is_taken(ggml_type type);

// One of the tensor's matrices, from `blocks` that start with it.
QuantizedMatrix read_blocks(const ggml_tensor& tensor, const std::byte* blocks, const Threads& threads);

// The reverse, for a matrix that came from blocks of this type.
void write_blocks(const QuantizedMatrix& matrix, ggml_type type, std::byte* blocks);

}  // namespace nybble::ggml
