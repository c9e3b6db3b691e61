// OpenCL's functions, looked up at run time so that the library loads where there are none. The harness uses this too,
// so it depends on nothing else of the library.
#pragma once

#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
#include <dlfcn.h>

#include <memory>
#include <type_traits>

namespace nybble::impl::opencl {

struct Driver {
  bool loaded() const { return library != nullptr && clCreateImage != nullptr; }

#ifdef __ANDROID__
  static constexpr const char* file = "libOpenCL.so";
#else
  static constexpr const char* file = "libOpenCL.so.1";
#endif
  void* library = dlopen(file, RTLD_NOW);

// NOLINTBEGIN(bugprone-macro-parentheses): a name is being declared
#define NYBBLE_LOOK_UP(name) \
  decltype(&::name) name = reinterpret_cast<decltype(&::name)>(library != nullptr ? dlsym(library, #name) : nullptr)
  // NOLINTEND(bugprone-macro-parentheses)
  NYBBLE_LOOK_UP(clBuildProgram);
  NYBBLE_LOOK_UP(clCreateBuffer);
  NYBBLE_LOOK_UP(clCreateCommandQueue);
  NYBBLE_LOOK_UP(clCreateContext);
  NYBBLE_LOOK_UP(clCreateImage);
  NYBBLE_LOOK_UP(clCreateKernel);
  NYBBLE_LOOK_UP(clCreateProgramWithSource);
  NYBBLE_LOOK_UP(clEnqueueCopyBuffer);
  NYBBLE_LOOK_UP(clEnqueueNDRangeKernel);
  NYBBLE_LOOK_UP(clEnqueueReadBuffer);
  NYBBLE_LOOK_UP(clEnqueueWriteBuffer);
  NYBBLE_LOOK_UP(clFinish);
  NYBBLE_LOOK_UP(clGetCommandQueueInfo);
  NYBBLE_LOOK_UP(clGetDeviceIDs);
  NYBBLE_LOOK_UP(clGetDeviceInfo);
  NYBBLE_LOOK_UP(clGetExtensionFunctionAddressForPlatform);
  NYBBLE_LOOK_UP(clGetKernelWorkGroupInfo);
  NYBBLE_LOOK_UP(clGetMemObjectInfo);
  NYBBLE_LOOK_UP(clGetPlatformIDs);
  NYBBLE_LOOK_UP(clGetProgramBuildInfo);
  NYBBLE_LOOK_UP(clReleaseCommandQueue);
  NYBBLE_LOOK_UP(clReleaseContext);
  NYBBLE_LOOK_UP(clReleaseKernel);
  NYBBLE_LOOK_UP(clReleaseMemObject);
  NYBBLE_LOOK_UP(clReleaseProgram);
  NYBBLE_LOOK_UP(clRetainCommandQueue);
  NYBBLE_LOOK_UP(clRetainContext);
  NYBBLE_LOOK_UP(clSetKernelArg);
#undef NYBBLE_LOOK_UP
};

inline const Driver& cl() {
  static const Driver driver;
  return driver;
}

struct Release {
  void operator()(cl_command_queue queue) const { cl().clReleaseCommandQueue(queue); }
  void operator()(cl_context context) const { cl().clReleaseContext(context); }
  void operator()(cl_kernel kernel) const { cl().clReleaseKernel(kernel); }
  void operator()(cl_mem memory) const { cl().clReleaseMemObject(memory); }
  void operator()(cl_program program) const { cl().clReleaseProgram(program); }
};

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Release>;

}  // namespace nybble::impl::opencl
