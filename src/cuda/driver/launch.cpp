#include "cuda/driver/launch.hpp"

#include <utility>

#include "core/arithmetic.hpp"
#include "core/error.hpp"

namespace nybble::impl::cuda {

void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  fail(status == cudaErrorMemoryAllocation ? NYBBLE_OUT_OF_MEMORY : NYBBLE_DEVICE_ERROR, "CUDA failed while {}: {}",
       doing, cudaGetErrorString(status));
}

int threads_past_half_an_sm(const void* kernel) {
  thread_local std::array<std::pair<const void*, int>, 31> known{};
  auto& [asked, threads] = known[reinterpret_cast<uintptr_t>(kernel) % known.size()];
  if (asked == kernel) return threads;
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "launching a kernel");
  // An SM has 512 registers for each of 128 lanes, and hands them out in eights.
  threads = 128 * (512 / round_up(attributes.numRegs, 8) / 2 + 1);
  asked = kernel;
  return threads;
}

}  // namespace nybble::impl::cuda
