// Tensors that are not 4-bit layers, read as plain numbers: floats, and the wider types that 4-bit GGUF files mix in.
#pragma once

#include "core/threads.hpp"
#include "core/view.hpp"
#include "formats/tensor.hpp"

namespace nybble::impl::formats {

bool reads_as_numbers(const Tensor& tensor);

// `values` has the tensor's last dimension as its columns, and all the others as its rows.
void read_dense(const Tensor& tensor, const View& values, const Threads& threads);

}  // namespace nybble::impl::formats
