// The CUDA backend of a build without CUDA.
#include "core/error.hpp"
#include "cuda/runtime/device.hpp"

namespace nybble::impl::cuda {

std::vector<DeviceInfo> list_devices() {
  return {{NYBBLE_BACKEND_CUDA, 0, "cuda", "",
           "nybble was built without CUDA; install its wheel, or build it again with the CUDA toolkit"}};
}

std::shared_ptr<const Device> open_device(const DeviceInfo& info) { fail(NYBBLE_NO_DEVICE, "{}", info.problem); }

}  // namespace nybble::impl::cuda
