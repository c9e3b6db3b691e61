#pragma once

#include "cuda/common/batches.hpp"
#include "cuda/driver/launch.hpp"
#include "cuda/plan/plan.hpp"

namespace nybble::impl::cuda {

void load_fallback_kernels();

void launch_fallback(const View& x, const Weights& w, const Epilogue& epilogue, const Batches& batches,
                     cudaStream_t stream);
void launch_dequantize(const Weights& w, const Gate& gate, const View& weights, cudaStream_t stream);

}  // namespace nybble::impl::cuda
