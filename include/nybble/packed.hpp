#pragma once

#include <nybble/packed.h>
#include <nybble/device.hpp>
#include <nybble/matrix.hpp>

#include <cstddef>
#include <span>
#include <utility>

namespace nybble {

// A stretch of device memory.
struct Memory {
  void* data = nullptr;
  size_t bytes = 0;
  size_t offset = 0;  // from `data` to the first of those bytes
};

class PackedMatrix {
 public:
  explicit PackedMatrix(std::shared_ptr<const nybble_packed> handle) : handle_(std::move(handle)) {}

  int64_t n() const { return info().n; }
  int64_t k() const { return info().k; }
  Device device() const { return Device(std::shared_ptr<const nybble_device>(handle_, info().device)); }

  // What `attach` needs. Both are valid while the matrix lives.
  Memory blob() const { return {info().blob, info().blob_bytes, info().blob_offset}; }
  std::span<const std::byte> descriptor() const {
    return {static_cast<const std::byte*>(info().descriptor), info().descriptor_bytes};
  }

  QuantizedMatrix unpack(void* stream = nullptr, const Threads& threads = {}) const {
    using namespace detail;
    return QuantizedMatrix(make(nybble_matrix_free, nybble_unpack, handle(), stream, address(to_c(threads))));
  }

  void dequantize(const View& weights, void* stream = nullptr, const Threads& threads = {}) const {
    using namespace detail;
    check(nybble_packed_dequantize(handle(), address(to_c(weights)), stream, address(to_c(threads))));
  }

  const nybble_packed* handle() const { return handle_.get(); }

 private:
  nybble_packed_info info() const {
    return detail::receive<nybble_packed_info>(NYBBLE_PACKED_INFO_INIT, nybble_packed_describe, handle());
  }

  std::shared_ptr<const nybble_packed> handle_;
};

inline size_t packed_bytes(const QuantizedMatrix& matrix, const Device& device) {
  return detail::receive<size_t>(0, nybble_packed_bytes, matrix.handle(), device.handle());
}

struct PackOptions {
  Memory blob = {};  // the caller's; by default the library allocates
  void* stream = nullptr;
  Threads threads = {};
};

inline PackedMatrix pack(const QuantizedMatrix& matrix, const Device& device, const PackOptions& options = {}) {
  const nybble_threads threads = detail::to_c(options.threads);
  const nybble_pack_options c_options{sizeof(nybble_pack_options), options.blob.data, options.blob.offset,
                                      options.blob.bytes,          options.stream,    &threads};
  return PackedMatrix(detail::make(nybble_packed_free, nybble_pack, matrix.handle(), device.handle(), &c_options));
}

inline PackedMatrix attach(const Device& device, std::span<const std::byte> descriptor, const Memory& blob) {
  return PackedMatrix(detail::make(nybble_packed_free, nybble_attach, device.handle(), descriptor.data(),
                                   descriptor.size(), blob.data, blob.offset, blob.bytes));
}

}  // namespace nybble
