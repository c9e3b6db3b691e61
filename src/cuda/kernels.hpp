// The host's side of the kernels. Each function works on the current device.
#pragma once

#include <cuda_runtime_api.h>

#include <array>

#include "core/operation.hpp"
#include "cuda/batches.hpp"
#include "cuda/plan.hpp"

namespace nybble::impl::cuda {

// Throws if the runtime reported a failure. `doing` completes "CUDA failed while ...".
void check(cudaError_t status, const char* doing);

// Whether this build has code of the same generation as an architecture, such as 86 for sm_86, and not newer.
bool is_compiled_for(int architecture);

// The runtime loads kernels lazily, which may synchronize. These do it ahead of the first call.
Kernel load_plain_kernels();  // returns the best that the device's code was compiled for
void load_prepare_kernels();
void load_decode_kernels(int max_shared_bytes);
void load_gemm_kernels(int max_shared_bytes, bool with_wgmma);

template <class Function>
void allow_shared_bytes(Function* kernel, int bytes) {
  check(cudaFuncSetAttribute(reinterpret_cast<const void*>(kernel), cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
        "loading nybble's kernels");
}

// A multiprocessor must drain to change its share of shared memory, so a small kernel between two products asks for
// theirs.
template <class Function>
void keep_shared_memory_large(Function* kernel) {
  check(cudaFuncSetAttribute(reinterpret_cast<const void*>(kernel), cudaFuncAttributePreferredSharedMemoryCarveout,
                             cudaSharedmemCarveoutMaxShared),
        "loading nybble's kernels");
}

struct Launch {
  dim3 grid;
  dim3 cluster = {};  // this and overlap need sm_90
  int threads;
  int shared_bytes = 0;
  bool overlap = false;  // may start before the previous kernel on the stream has ended
  cudaStream_t stream;
};

template <class... Parameters>
void launch(void (*kernel)(Parameters...), const Launch& how, const Parameters&... arguments) {
  std::array<cudaLaunchAttribute, 2> attributes{};
  unsigned count = 0;
  if (how.overlap) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (how.cluster.x * how.cluster.y > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {how.cluster.x, how.cluster.y, 1};
  }
  const cudaLaunchConfig_t config{how.grid,   dim3(how.threads), static_cast<size_t>(how.shared_bytes),
                                  how.stream, attributes.data(), count};
  std::array<void*, sizeof...(Parameters)> pointers{const_cast<Parameters*>(&arguments)...};
  check(cudaLaunchKernelExC(&config, reinterpret_cast<const void*>(kernel), pointers.data()), "launching a kernel");
}

// Returns x as it will lie in the scratch: padded, in the stored order, and with each f32 row as two bf16 ones.
View launch_prepare(const View& x, const Weights& w, void* scratch, int multiprocessors, bool overlap,
                    cudaStream_t stream);
void launch_decode(const View& x, const Weights& w, const Epilogue& epilogue, const Batches& batches, const Plan& plan,
                   bool overlap, cudaStream_t stream);
void launch_gemm(const View& x, const Weights& w, const Epilogue& epilogue, const Batches& batches, const Plan& plan,
                 int multiprocessors, bool overlap, cudaStream_t stream);
void launch_plain(const View& x, const Weights& w, const Epilogue& epilogue, const Batches& batches,
                  cudaStream_t stream);
void launch_dequantize(const Weights& w, const Gate& gate, const View& weights, cudaStream_t stream);

}  // namespace nybble::impl::cuda
