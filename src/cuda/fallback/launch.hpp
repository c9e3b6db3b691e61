#pragma once

#include "cuda/common/batches.hpp"
#include "cuda/driver/launch.hpp"
#include "cuda/plan/plan.hpp"

namespace nybble::impl::cuda {

// Whether this build has code of the same generation as an architecture, such as 86 for sm_86, and not newer.
bool is_compiled_for(int architecture);

// Returns the best that the device's code was compiled for.
Arch load_fallback_kernels();

void launch_fallback(const View& x, const Weights& w, const Epilogue& epilogue, const Batches& batches,
                     cudaStream_t stream);
void launch_dequantize(const Weights& w, const Gate& gate, const View& weights, cudaStream_t stream);

}  // namespace nybble::impl::cuda
