// The host's side of the kernels. Each function works on the current device.
#pragma once

#include <cuda_runtime_api.h>

#include "core/operation.hpp"
#include "cuda/plan.hpp"

namespace nybble::impl::cuda {

// Throws if the runtime reported a failure. `doing` completes "CUDA failed while ...".
void check(cudaError_t status, const char* doing);

// Whether this build has code of the same generation as an architecture, such as 86 for sm_86, and not newer.
bool is_compiled_for(int architecture);

// The runtime loads kernels lazily, which may synchronize. These do it ahead of the first call.
int load_plain_kernels();  // returns the architecture that the device's code was compiled for
void load_prepare_kernels();
void load_decode_kernels(int max_shared_bytes);

// Lets a kernel start before the previous one on its stream has ended. For sm_90 and later.
inline cudaLaunchAttribute overlap_attribute() {
  cudaLaunchAttribute attribute{};
  attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attribute.val.programmaticStreamSerializationAllowed = 1;
  return attribute;
}

// Returns x as it will lie in the scratch: padded, in the stored order, and with each f32 row as two bf16 ones.
View launch_prepare(const View& x, const Weights& w, void* scratch, int multiprocessors, bool overlap,
                    cudaStream_t stream);
void launch_decode(const View& x, const Weights& w, const Epilogue& epilogue, const Plan& plan, bool overlap,
                   cudaStream_t stream);
void launch_plain(const View& x, const Weights& w, const Epilogue& epilogue, cudaStream_t stream);
void launch_dequantize(const Weights& w, const View& weights, cudaStream_t stream);

}  // namespace nybble::impl::cuda
