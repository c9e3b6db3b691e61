// Loading and launching kernels, on the current device. The runtime loads them lazily, which may synchronize, so each
// kernel's folder has a function that does it ahead of the first call.
#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>
#include <array>

namespace nybble::impl::cuda {

// Throws if the runtime reported a failure. `doing` completes "CUDA failed while ...".
void check(cudaError_t status, const char* doing);

template <class Function>
void allow_shared_bytes(Function* kernel, int bytes) {
  check(cudaFuncSetAttribute(reinterpret_cast<const void*>(kernel), cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
        "loading nybble's kernels");
}

// An SM must drain to change its share of shared memory, so a small kernel between two products asks for theirs.
template <class Function>
void keep_shared_memory_large(Function* kernel) {
  check(cudaFuncSetAttribute(reinterpret_cast<const void*>(kernel), cudaFuncAttributePreferredSharedMemoryCarveout,
                             cudaSharedmemCarveoutMaxShared),
        "loading nybble's kernels");
}

// The fewest threads that take more than half of an SM's registers. See common/spread.cuh.
int threads_past_half_an_sm(const void* kernel);

struct Launch {
  dim3 grid;
  dim3 cluster = {};  // this and `pdl` need sm_90
  int threads;
  bool spreads = false;  // adds threads, until no two of the CTAs fit one SM
  int shared_bytes = 0;
  bool pdl = false;  // may start before the previous kernel on the stream has ended
  cudaStream_t stream;
};

template <class... Parameters>
void launch(void (*kernel)(Parameters...), const Launch& how, const Parameters&... arguments) {
  std::array<cudaLaunchAttribute, 2> attributes{};
  unsigned count = 0;
  if (how.pdl) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (how.cluster.x * how.cluster.y > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {how.cluster.x, how.cluster.y, 1};
  }
  const auto* function = reinterpret_cast<const void*>(kernel);
  const int threads = how.spreads ? std::max(how.threads, threads_past_half_an_sm(function)) : how.threads;
  const cudaLaunchConfig_t config{how.grid,   dim3(threads),     static_cast<size_t>(how.shared_bytes),
                                  how.stream, attributes.data(), count};
  std::array<void*, sizeof...(Parameters)> pointers{const_cast<Parameters*>(&arguments)...};
  check(cudaLaunchKernelExC(&config, function, pointers.data()), "launching a kernel");
}

}  // namespace nybble::impl::cuda
