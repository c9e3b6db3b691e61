// The few functions of the CUDA driver that the runtime has no match for.
#pragma once

#include <cuda.h>

namespace nybble::impl::cuda {

struct Driver {
  decltype(cuCtxGetCurrent)* get_context;
  decltype(cuCtxSetCurrent)* set_context;
  decltype(cuTensorMapEncodeTiled)* encode_tensor_map;
};

// Looked up at run time, since the library must load where there is no driver to link.
const Driver& driver();

}  // namespace nybble::impl::cuda
