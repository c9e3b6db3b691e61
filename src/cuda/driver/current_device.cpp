// The runtime cannot say that no device is current: it answers 0, and switching "back" to that would create a context
// on a GPU that the caller never named. So the context is saved and restored through the driver.
#include "cuda/driver/current_device.hpp"

#include "cuda/driver/entry_points.hpp"
#include "cuda/driver/launch.hpp"

namespace nybble::impl::cuda {

CurrentDevice::CurrentDevice(int index) {
  int current = -1;
  driver().get_context(&previous_);
  if (previous_ != nullptr) check(cudaGetDevice(&current), "asking for the current device");
  switched_ = current != index;
  if (switched_) check(cudaSetDevice(index), "switching devices");
}

CurrentDevice::~CurrentDevice() {
  if (switched_) driver().set_context(previous_);
}

}  // namespace nybble::impl::cuda
