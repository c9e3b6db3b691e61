// cuBLAS, as the yardstick of 16-bit weights. It is loaded at run time, so nothing needs it to build or to start.
#pragma once

#include <memory>

#include "harness/timer/timer.hpp"

namespace nybble::harness {

// Works on the current device and the given stream. Null where cuBLAS is not installed.
std::unique_ptr<DenseProduct> load_cublas(const Device& device, void* stream);

}  // namespace nybble::harness
