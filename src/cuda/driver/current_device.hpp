#pragma once

#include <cuda.h>

namespace nybble::impl::cuda {

// Makes a device current for one call, and then gives the thread back its context, or its lack of one.
class CurrentDevice {
 public:
  explicit CurrentDevice(int index);
  CurrentDevice(const CurrentDevice&) = delete;
  CurrentDevice& operator=(const CurrentDevice&) = delete;
  ~CurrentDevice();

 private:
  CUcontext previous_ = nullptr;
  bool switched_ = false;
};

}  // namespace nybble::impl::cuda
