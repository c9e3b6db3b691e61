#pragma once

#include <cuda_runtime_api.h>

#include "core/norm.hpp"

namespace nybble::impl::cuda {

void load_norm_kernels();
void launch_norm(const Norm& norm, bool pdl, cudaStream_t stream);

}  // namespace nybble::impl::cuda
