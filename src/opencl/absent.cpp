// The OpenCL backend of a build without OpenCL.
#include "core/error.hpp"
#include "opencl/device.hpp"

namespace nybble::impl::opencl {

const std::vector<DeviceInfo>& list_devices() {
  static const std::vector<DeviceInfo> none{
      {NYBBLE_BACKEND_OPENCL, 0, "opencl", "",
       "nybble was built without OpenCL; install its headers and build it again"}};
  return none;
}

std::shared_ptr<const Device> open_device(const DeviceInfo& info) { fail(NYBBLE_NO_DEVICE, "{}", info.problem); }

std::shared_ptr<const Device> open_queue(void* /*queue*/) { return open_device(list_devices().front()); }

}  // namespace nybble::impl::opencl
