// x as TMA sees it. Rows past M and columns past K arrive as zeros.
#pragma once

#include <cuda.h>

#include "core/view.hpp"

namespace nybble::impl::cuda {

// One copy brings a box of `box_rows` rows of `box_bytes`. A prepared f32 x counts as the bf16 rows that it is.
CUtensorMap make_x_tensor_map(const View& x, int box_bytes, int box_rows, CUtensorMapSwizzle swizzle);

}  // namespace nybble::impl::cuda
