#include <fmt/ranges.h>

#include <algorithm>
#include <string_view>
#include <vector>

#include "api/boundary.hpp"
#include "cpu/device.hpp"
#include "cuda/runtime/device.hpp"
#include "opencl/device.hpp"

namespace nybble::impl {
namespace {

const DeviceInfo& cpu_info() {
  static const DeviceInfo info = cpu::describe_device();
  return info;
}

const std::vector<DeviceInfo>& cuda_infos() {
  static const std::vector<DeviceInfo> infos = cuda::list_devices();
  return infos;
}

// Best first. OpenCL on a processor is slower than nybble's own kernels for it.
const std::vector<DeviceInfo>& all_devices() {
  static const std::vector<DeviceInfo> devices = [] {
    std::vector<DeviceInfo> found = cuda_infos();
    const std::vector<DeviceInfo>& opencl = opencl::list_devices();
    std::ranges::copy_if(opencl, std::back_inserter(found), &DeviceInfo::is_gpu);
    found.push_back(cpu_info());
    std::ranges::remove_copy_if(opencl, std::back_inserter(found), &DeviceInfo::is_gpu);
    return found;
  }();
  return devices;
}

// It wakes no driver that the answer does not need.
const DeviceInfo& find_device(std::string_view name) {
  if (name == "cpu") return cpu_info();
  if (name == "auto") {
    if (cuda_infos().front().problem.empty()) return cuda_infos().front();
    return *std::ranges::find(all_devices(), "", &DeviceInfo::problem);
  }

  const std::string_view backend = name.substr(0, name.find(':'));
  const std::string_view index = name == backend ? "0" : name.substr(backend.size() + 1);
  require((backend == "cuda" || backend == "opencl") && !index.empty() &&
              index.find_first_not_of("0123456789") == std::string_view::npos,
          "'{}' is not a device name; use auto, cpu, cuda, cuda:i, opencl or opencl:i", name);

  for (const DeviceInfo& device : backend == "cuda" ? cuda_infos() : opencl::list_devices()) {
    // A backend without devices is listed under its bare name.
    if (device.name == backend || device.name == fmt::format("{}:{}", backend, index)) return device;
  }
  std::vector<std::string_view> names;
  for (const DeviceInfo& device : all_devices()) {
    if (device.problem.empty()) names.push_back(device.name);
  }
  fail(NYBBLE_NO_DEVICE, "there is no device {}; this machine has {}", name, fmt::join(names, ", "));
}

std::shared_ptr<const Device> open_device(std::string_view name) {
  const DeviceInfo& info = find_device(name);
  if (!info.problem.empty()) fail(NYBBLE_NO_DEVICE, "{} cannot be used: {}", info.name, info.problem);
  switch (info.backend) {
    case NYBBLE_BACKEND_CUDA: return cuda::open_device(info);
    case NYBBLE_BACKEND_OPENCL: return opencl::open_device(info);
    default: return cpu::open_device(info);
  }
}

nybble_device_info to_c(const DeviceInfo& info) {
  return {.struct_size = sizeof(nybble_device_info),
          .backend = info.backend,
          .index = info.index,
          .name = info.name.c_str(),
          .description = info.description.c_str(),
          .problem = info.problem.empty() ? nullptr : info.problem.c_str()};
}

}  // namespace
}  // namespace nybble::impl

using namespace nybble::impl;

nybble_status nybble_device_count(size_t* count) {
  return guarded([&] { *not_null("count", count) = all_devices().size(); });
}

nybble_status nybble_device_entry(size_t position, nybble_device_info* info) {
  return guarded([&] {
    require(position < all_devices().size(), "position is {}; it must be below {}", position, all_devices().size());
    write_struct("info", info, to_c(all_devices()[position]));
  });
}

nybble_status nybble_device_open(const char* name, nybble_device** device) {
  return create(device, [&] { return open_device(not_null("the device's name", name)); });
}

nybble_status nybble_device_from_opencl(void* queue, nybble_device** device) {
  return create(device, [&] { return opencl::open_queue(not_null("the queue", queue)); });
}

void nybble_device_free(nybble_device* device) { delete device; }

nybble_status nybble_device_describe(const nybble_device* device, nybble_device_info* info) {
  return guarded([&] { write_struct("info", info, to_c(device_of(device)->info())); });
}

nybble_status nybble_device_default_stream(const nybble_device* device, void** stream) {
  return guarded([&] { *not_null("stream", stream) = device_of(device)->default_stream(); });
}

nybble_status nybble_memory_allocate(const nybble_device* device, size_t bytes, void** memory) {
  return guarded([&] {
    not_null("the pointer for the result", memory);
    *memory = device_of(device)->allocate(std::max<size_t>(bytes, 1));
  });
}

void nybble_memory_free(const nybble_device* device, void* memory) {
  if (device != nullptr && memory != nullptr) device->device->free(memory);
}

nybble_status nybble_memory_write(const nybble_device* device, void* memory, const void* from, size_t bytes,
                                  size_t offset, void* stream) {
  return guarded([&] {
    if (bytes == 0) return;
    device_of(device)->write({not_null("the memory", memory), offset, bytes}, not_null("the source", from), stream);
  });
}

nybble_status nybble_memory_read(const nybble_device* device, const void* memory, void* to, size_t bytes, size_t offset,
                                 void* stream) {
  return guarded([&] {
    if (bytes == 0) return;
    device_of(device)->read({const_cast<void*>(not_null("the memory", memory)), offset, bytes},
                            not_null("the destination", to), stream);
  });
}
