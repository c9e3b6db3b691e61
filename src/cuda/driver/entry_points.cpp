#include "cuda/driver/entry_points.hpp"

#include "core/error.hpp"
#include "cuda/driver/launch.hpp"

namespace nybble::impl::cuda {
namespace {

template <class Function>
Function* look_up(const char* name) {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault), "looking for the driver");
  if (function == nullptr) fail(NYBBLE_DEVICE_ERROR, "the NVIDIA driver lacks {}", name);
  return reinterpret_cast<Function*>(function);
}

}  // namespace

const Driver& driver() {
  static const Driver functions{look_up<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent"),
                                look_up<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent"),
                                look_up<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled")};
  return functions;
}

}  // namespace nybble::impl::cuda
