// The buffers into which a program loads its weights.
#pragma once

#include <ggml-backend.h>
#include <nybble/packed.hpp>

namespace nybble::ggml {

ggml_backend_buffer_type weights_buffer_type(ggml_backend_dev_t device);

// Whether the tensor is matrices of a type that nybble takes, which are stored as they are: no view, and no result of
// an operation.
bool can_pack(const ggml_tensor& tensor);

// Its matrices as a stack. Those that were not loaded into one of these buffers are packed on the spot.
PackedMatrix packed_weights(const ggml_tensor& tensor, const Threads& threads);

}  // namespace nybble::ggml
