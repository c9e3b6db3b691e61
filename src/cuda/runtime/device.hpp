// The CUDA backend, as the rest of the library sees it. This header needs no CUDA toolkit.
#pragma once

#include <memory>
#include <vector>

#include "core/device.hpp"

namespace nybble::impl::cuda {

// Never empty: with no GPU it holds one entry called "cuda", whose problem says why.
std::vector<DeviceInfo> list_devices();

std::shared_ptr<const Device> open_device(const DeviceInfo& info);

}  // namespace nybble::impl::cuda
