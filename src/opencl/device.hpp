#pragma once

#include <memory>
#include <vector>

#include "core/device.hpp"

namespace nybble::impl::opencl {

// GPUs first. With no device there is one entry, which says why.
const std::vector<DeviceInfo>& list_devices();

// In a context of nybble's own, which all who hold the device share.
std::shared_ptr<const Device> open_device(const DeviceInfo& info);

// In the context of the caller's cl_command_queue.
std::shared_ptr<const Device> open_queue(void* queue);

}  // namespace nybble::impl::opencl
