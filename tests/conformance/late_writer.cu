#include "late_writer.hpp"

namespace nybble::conformance {
namespace {

__global__ void late_writer(uint4* to, const uint4* from, size_t count) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
  constexpr long long delay_clocks = 4'000'000;
  for (const long long start = clock64(); clock64() - start < delay_clocks;) __nanosleep(1000);
  for (size_t i = threadIdx.x; i < count; i += blockDim.x) to[i] = from[i];
}

}  // namespace

cudaError_t copy_late(void* to, const void* from, size_t bytes, cudaStream_t stream) {
  late_writer<<<1, 256, 0, stream>>>(static_cast<uint4*>(to), static_cast<const uint4*>(from), bytes / sizeof(uint4));
  return cudaGetLastError();
}

}  // namespace nybble::conformance
