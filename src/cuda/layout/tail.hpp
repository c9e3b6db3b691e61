// What follows the strips in a blob:
//
//   scale bounds   an f32 for each row, at least as large as its finite scales. With it, a kernel that rounds weights
//                  to 16 bits first brings them into that type's range
//   row scales     in their own type, if the layout has them
//   Lookups        if it has them
#pragma once

#include "cuda/layout/layout.hpp"

namespace nybble::impl::cuda {

void write_tail(const QuantizedMatrix& stored, const Layout& layout, BlobWriter& blob, const Threads& threads);

// Whether the scales are f16, with no zero points, and no row's largest is over 32 times another that is not 0.
// ZeroPointCodec::Fused then has the range to dequantize it to f16.
bool has_close_scales(const QuantizedMatrix& matrix);

}  // namespace nybble::impl::cuda
