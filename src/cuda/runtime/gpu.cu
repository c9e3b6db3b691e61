#include <algorithm>
#include <array>

#include "cuda/runtime/gpu.hpp"

namespace nybble::impl::cuda {
namespace {

// A kernel to ask about, which is never run. The runtime reports code for sm_90 and for sm_90a alike, so its bounds
// tell them apart.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
__global__ void __launch_bounds__(2 * warp_lanes) witness() {}
#else
__global__ void __launch_bounds__(warp_lanes) witness() {}
#endif

// With CTAs that each take their share of an SM's shared memory, as those of the products do.
int count_clusters(int size, int ctas_per_sm, int sm_shared_bytes) {
  cudaLaunchAttribute cluster{};
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim = {static_cast<unsigned>(size), 1, 1};
  const size_t shared_bytes = sm_shared_bytes / ctas_per_sm / 128 * 128 - reserved_shared_bytes;
  const cudaLaunchConfig_t config{dim3(size), dim3(warp_lanes), shared_bytes, nullptr, &cluster, 1};
  int count = 0;
  const cudaError_t status = cudaOccupancyMaxActiveClusters(&count, witness, &config);
  if (status == cudaErrorInvalidClusterSize) return 0;
  check(status, "asking how many clusters fit");
  return count;
}

cudaFuncAttributes witness_attributes() {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, witness), "loading nybble's kernels");
  return attributes;
}

}  // namespace

bool is_compiled_for(int architecture) {
  return std::ranges::any_of(std::array{__CUDA_ARCH_LIST__}, [=](int compiled) {
    return compiled / 100 == architecture / 10 && compiled / 10 <= architecture;
  });
}

Arch loaded_arch() {
  const cudaFuncAttributes attributes = witness_attributes();
  if (attributes.ptxVersion < 90) return attributes.ptxVersion < 80 ? Arch::fallback : Arch::ampere;
  return attributes.maxThreadsPerBlock == 2 * warp_lanes ? Arch::hopper : Arch::blackwell;
}

bool loaded_fp8() { return witness_attributes().ptxVersion >= 89; }

int attribute(cudaDeviceAttr which) {
  int device = 0;
  int value = 0;
  check(cudaGetDevice(&device), "asking for the device's properties");
  check(cudaDeviceGetAttribute(&value, which, device), "asking for the device's properties");
  return value;
}

Gpu examine_gpu() {
  // Memory moves data twice a clock. Some integrated GPUs report no clock for it.
  const int64_t bytes_per_millisecond =
      int64_t{attribute(cudaDevAttrMemoryClockRate)} * 2 * attribute(cudaDevAttrGlobalMemoryBusWidth) / 8;
  constexpr int64_t least_bytes_per_clock = 64;
  const int kilohertz = std::max(1000, attribute(cudaDevAttrClockRate));
  Gpu gpu{
      .arch = loaded_arch(),
      .sms = attribute(cudaDevAttrMultiProcessorCount),
      .shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
      .memory_bytes_per_clock = static_cast<int>(std::max(least_bytes_per_clock, bytes_per_millisecond / kilohertz)),
      .megahertz = kilohertz / 1000};
  if (!has_clusters(gpu.arch)) return gpu;
  allow_shared_bytes(witness, attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin));
  for (int ctas = 1; ctas <= max_ctas_per_sm; ++ctas) {
    for (int size = 2; size <= max_split_k; ++size) {
      gpu.clusters[ctas - 1][size - 2] = count_clusters(size, ctas, gpu.shared_bytes);
    }
  }
  return gpu;
}

}  // namespace nybble::impl::cuda
