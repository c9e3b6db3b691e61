#include "cuda/driver/launch.hpp"

#include "core/error.hpp"

namespace nybble::impl::cuda {

void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  fail(status == cudaErrorMemoryAllocation ? NYBBLE_OUT_OF_MEMORY : NYBBLE_DEVICE_ERROR, "CUDA failed while {}: {}",
       doing, cudaGetErrorString(status));
}

}  // namespace nybble::impl::cuda
