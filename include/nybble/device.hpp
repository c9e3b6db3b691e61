#pragma once

#include <nybble/device.h>
#include <nybble/types.hpp>

#include <string>
#include <utility>
#include <vector>

namespace nybble {

enum class Backend : nybble_backend {
  cpu = NYBBLE_BACKEND_CPU,
  cuda = NYBBLE_BACKEND_CUDA,
  opencl = NYBBLE_BACKEND_OPENCL
};

struct DeviceInfo {
  Backend backend = Backend::cpu;
  int index = 0;
  std::string name;
  std::string description;
  std::string problem;  // empty if the device can be used
};

namespace detail {

inline DeviceInfo from_c(const nybble_device_info& info) {
  return {static_cast<Backend>(info.backend), info.index, info.name, info.description,
          info.problem != nullptr ? info.problem : ""};
}

}  // namespace detail

// Every device, best first.
inline std::vector<DeviceInfo> devices() {
  using namespace detail;
  std::vector<DeviceInfo> all(receive<size_t>(0, nybble_device_count));
  for (size_t i = 0; i < all.size(); ++i) {
    all[i] = from_c(receive<nybble_device_info>(NYBBLE_DEVICE_INFO_INIT, nybble_device_entry, i));
  }
  return all;
}

class Device {
 public:
  explicit Device(const std::string& name = "auto")
      : handle_(detail::make(nybble_device_free, nybble_device_open, name.c_str())) {}
  explicit Device(std::shared_ptr<const nybble_device> handle) : handle_(std::move(handle)) {}

  // In the context of the caller's cl_command_queue.
  static Device from_opencl(void* queue) {
    return Device(detail::make(nybble_device_free, nybble_device_from_opencl, queue));
  }

  DeviceInfo info() const {
    using namespace detail;
    return from_c(receive<nybble_device_info>(NYBBLE_DEVICE_INFO_INIT, nybble_device_describe, handle()));
  }

  void* default_stream() const { return detail::receive<void*>(nullptr, nybble_device_default_stream, handle()); }

  const nybble_device* handle() const { return handle_.get(); }

 private:
  std::shared_ptr<const nybble_device> handle_;
};

// Memory on a device. Copies to and from it follow the work already on `stream`, and wait.
class Buffer {
 public:
  Buffer(const Device& device, size_t bytes)
      : memory_(detail::receive<void*>(nullptr, nybble_memory_allocate, device.handle(), bytes), Free{device}),
        bytes_(bytes) {}

  void* data() const { return memory_.get(); }
  size_t bytes() const { return bytes_; }

  void write(const void* from, size_t bytes, size_t offset = 0, void* stream = nullptr) {
    check_range(offset, bytes);
    detail::check(nybble_memory_write(device(), data(), from, bytes, offset, stream));
  }
  void read(void* to, size_t bytes, size_t offset = 0, void* stream = nullptr) const {
    check_range(offset, bytes);
    detail::check(nybble_memory_read(device(), data(), to, bytes, offset, stream));
  }

 private:
  struct Free {
    Device device;
    void operator()(void* memory) const { nybble_memory_free(device.handle(), memory); }
  };

  const nybble_device* device() const { return memory_.get_deleter().device.handle(); }

  void check_range(size_t offset, size_t bytes) const {
    if (offset <= bytes_ && bytes <= bytes_ - offset) return;
    const std::string message = "a copy of " + std::to_string(bytes) + " bytes at offset " + std::to_string(offset) +
                                " does not fit a buffer of " + std::to_string(bytes_);
    throw Error(NYBBLE_INVALID_ARGUMENT, message.c_str());
  }

  std::unique_ptr<void, Free> memory_;
  size_t bytes_;
};

}  // namespace nybble
