// The OpenCL devices of this machine, and what each reports of itself.
#pragma once

#include <string>
#include <vector>

#include "core/device.hpp"
#include "opencl/calls.hpp"
#include "opencl/plan.hpp"

namespace nybble::impl::opencl {

template <class Value>
Value ask(cl_device_id device, cl_device_info what) {
  return query<Value>(cl().clGetDeviceInfo, device, what);
}

bool has_extension(cl_device_id device, const std::string& name);

// As 12 for 1.2.
int version_of(cl_device_id device);

// In the order of list_devices.
const std::vector<cl_device_id>& device_ids();

DeviceInfo describe_device(cl_device_id device);

// All but the sizes of sub-groups, which only the compiler knows.
Traits traits_of(cl_device_id device);

}  // namespace nybble::impl::opencl
