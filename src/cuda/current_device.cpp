// The runtime cannot say that no device is current: it answers 0, and switching "back" to that would create a context
// on a GPU that the caller never named. So the context is saved and restored through the driver.
#include "cuda/current_device.hpp"

#include "core/error.hpp"
#include "cuda/kernels.hpp"

namespace nybble::impl::cuda {
namespace {

// Looked up at run time, since the library must load where there is no driver to link.
template <class Function>
Function* driver_function(const char* name) {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault), "looking for the driver");
  if (function == nullptr) fail(NYBBLE_DEVICE_ERROR, "the NVIDIA driver lacks {}", name);
  return reinterpret_cast<Function*>(function);
}

struct Driver {
  decltype(cuCtxGetCurrent)* get_context = driver_function<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  decltype(cuCtxSetCurrent)* set_context = driver_function<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
};

const Driver& driver() {
  static const Driver functions;
  return functions;
}

}  // namespace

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
