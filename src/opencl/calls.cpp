#include "opencl/calls.hpp"

#include "core/error.hpp"

namespace nybble::impl::opencl {

void check(cl_int status, const char* doing) {
  if (status == CL_SUCCESS) return;
  if (status == CL_MEM_OBJECT_ALLOCATION_FAILURE || status == CL_OUT_OF_HOST_MEMORY) {
    fail(NYBBLE_OUT_OF_MEMORY, "OpenCL ran out of memory while {}", doing);
  }
  fail(NYBBLE_DEVICE_ERROR, "OpenCL failed while {}: error {} of CL/cl.h", doing, status);
}

}  // namespace nybble::impl::opencl
