#pragma once

#include "cuda/common/batches.hpp"
#include "cuda/driver/launch.hpp"
#include "cuda/plan/plan.hpp"

namespace nybble::impl::cuda {

void load_gemv_kernels(int max_shared_bytes);

void launch_gemv(const View& x, const Weights& w, const Epilogue& epilogue, const Batches& batches, const Plan& plan,
                 std::byte* slice_sums, int sms, bool pdl, cudaStream_t stream);

}  // namespace nybble::impl::cuda
