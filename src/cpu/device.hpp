// The CPU backend, as the rest of the library sees it.
#pragma once

#include <memory>

#include "core/device.hpp"

namespace nybble::impl::cpu {

DeviceInfo describe_device();

std::shared_ptr<const Device> open_device(const DeviceInfo& info);

}  // namespace nybble::impl::cpu
