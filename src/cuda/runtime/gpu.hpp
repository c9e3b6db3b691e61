// Asks the current device what plans need to know.
#pragma once

#include "cuda/driver/launch.hpp"
#include "cuda/plan/gpu.hpp"

namespace nybble::impl::cuda {

// Whether this build has code of the same generation as an architecture, such as 86 for sm_86, and not newer.
bool is_compiled_for(int architecture);

// What counts is the code that runs: a build for sm_80 alone has no Hopper instructions, even on a Hopper.
Arch loaded_arch();
bool loaded_fp8();

int attribute(cudaDeviceAttr which);
Gpu examine_gpu();

}  // namespace nybble::impl::cuda
