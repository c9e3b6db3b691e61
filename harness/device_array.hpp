#pragma once

#include <nybble/device.hpp>

#include "harness/host_array.hpp"

namespace nybble::harness {

// Bytes of all ones are a NaN in every type, so whatever reads them into a result shows.
inline constexpr std::byte poison{0xff};

// Where an array lies in its buffer.
struct Placement {
  int64_t row_stride = contiguous;  // in elements; may be negative, or 0 to repeat the first row
  int64_t offset = 0;               // in elements, from a well-aligned address
  int64_t guard_bytes = 256;        // on either side; with none, a memory checker sees a read past the ends
};

// A matrix in a buffer of its own on a device. All of the buffer that is not the matrix holds poison.
class DeviceArray {
 public:
  // The matrix starts as poison too.
  DeviceArray(const Device& device, DType dtype, int64_t rows, int64_t columns, const Placement& placement = {});
  DeviceArray(const Device& device, const HostArray& values, const Placement& placement = {});

  const View& view() const { return view_; }

  // Copies follow the work on the null stream, or on the one given, and wait.
  void write(const HostArray& values);
  HostArray read(void* stream = nullptr) const;
  int64_t damaged_bytes_around() const;

 private:
  size_t row_bytes() const { return view_.columns * size_of(view_.dtype); }
  size_t row_offset(int64_t row) const;
  std::vector<std::byte> read_buffer(void* stream) const;

  Buffer buffer_;
  View view_;
};

Buffer poisoned_buffer(const Device& device, size_t bytes);

}  // namespace nybble::harness
