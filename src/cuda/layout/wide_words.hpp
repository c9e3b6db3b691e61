// The codes of one chunk, where they have more than four bits. layout.hpp has the picture.
#pragma once

#include "core/matrix.hpp"

namespace nybble::impl::cuda {

void write_wide_words(const QuantizedMatrix& stored, int strip, int chunk, uint8_t* out);
void read_wide_words(const uint8_t* in, int strip, int chunk, QuantizedMatrix& stored);

}  // namespace nybble::impl::cuda
