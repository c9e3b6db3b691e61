#pragma once

#include "core/view.hpp"
#include "cuda/driver/launch.hpp"
#include "cuda/layout/limits.hpp"

namespace nybble::impl::cuda {

void load_prepare_kernels();

// Returns x as it will lie in the scratch: padded, in the stored order, and with each f32 row as two bf16 ones.
View launch_prepare(const View& x, const Weights& w, std::byte* scratch, int sms, bool pdl, cudaStream_t stream);

}  // namespace nybble::impl::cuda
