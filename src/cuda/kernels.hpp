// The host's side of the kernels. Each function works on the current device.
#pragma once

#include <cuda_runtime_api.h>

#include "core/operation.hpp"
#include "cuda/plan.hpp"

namespace nybble::impl::cuda {

// Throws if the runtime reported a failure. `doing` completes "CUDA failed while ...".
void check(cudaError_t status, const char* doing);

// The oldest architecture that this build has code for, as in 75 for sm_75.
int oldest_compiled_architecture();

// The runtime loads kernels lazily, which may synchronize. These do it ahead of the first call.
// The first returns the architecture that the device's code was compiled for.
int load_plain_kernels();
void load_decode_kernels(int max_shared_bytes);

// No call has more than this many passes over the weights: it is the limit of a grid's second dimension.
inline constexpr int64_t max_passes = 65535;
inline constexpr int plain_pass_tokens = 8;

void launch_decode(const View& x, const Weights& w, const Epilogue& epilogue, const Plan& plan, bool overlap_launches,
                   cudaStream_t stream);
void launch_plain(const View& x, const Weights& w, const Epilogue& epilogue, cudaStream_t stream);
void launch_dequantize(const Weights& w, const View& weights, cudaStream_t stream);

}  // namespace nybble::impl::cuda
