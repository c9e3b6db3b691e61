#include "harness/device_array.hpp"

#include <algorithm>
#include <cstdlib>
#include <stdexcept>

namespace nybble::harness {
namespace {

int64_t stride_of(const Placement& placement, int64_t columns) {
  return placement.row_stride == contiguous ? columns : placement.row_stride;
}

size_t buffer_bytes(DType dtype, int64_t rows, int64_t columns, const Placement& placement) {
  const int64_t span = rows == 0 ? 0 : (rows - 1) * std::abs(stride_of(placement, columns)) + columns;
  return (placement.offset + span) * size_of(dtype) + 2 * placement.guard_bytes;
}

}  // namespace

Buffer poisoned_buffer(const Device& device, size_t bytes) {
  Buffer buffer(device, bytes);
  buffer.write(std::vector(bytes, poison).data(), bytes);
  return buffer;
}

DeviceArray::DeviceArray(const Device& device, DType dtype, int64_t rows, int64_t columns, const Placement& placement)
    : buffer_(poisoned_buffer(device, buffer_bytes(dtype, rows, columns, placement))),
      view_{buffer_.data(), dtype, rows, columns, stride_of(placement, columns)} {
  const int64_t below_first_row = std::max<int64_t>(rows - 1, 0) * std::max<int64_t>(-view_.row_stride, 0);
  view_.offset = placement.guard_bytes + (placement.offset + below_first_row) * size_of(dtype);
}

DeviceArray::DeviceArray(const Device& device, const HostArray& values, const Placement& placement)
    : DeviceArray(device, values.dtype(), values.rows(), values.columns(), placement) {
  write(values);
}

size_t DeviceArray::row_offset(int64_t row) const {
  return static_cast<int64_t>(view_.offset) + row * view_.row_stride * static_cast<int64_t>(size_of(view_.dtype));
}

std::vector<std::byte> DeviceArray::read_buffer(void* stream) const {
  std::vector<std::byte> image(buffer_.bytes());
  buffer_.read(image.data(), image.size(), 0, stream);
  return image;
}

void DeviceArray::write(const HostArray& values) {
  if (values.dtype() != view_.dtype || values.rows() != view_.rows || values.columns() != view_.columns) {
    throw std::invalid_argument("the values must have the device array's type and shape");
  }
  std::vector image(buffer_.bytes(), poison);
  // Last to first, so that where rows coincide the first one stands.
  for (int64_t row = view_.rows - 1; row >= 0; --row) std::ranges::copy(values.row(row), &image[row_offset(row)]);
  buffer_.write(image.data(), image.size());
}

HostArray DeviceArray::read(void* stream) const {
  const std::vector<std::byte> image = read_buffer(stream);
  HostArray values(view_.dtype, view_.rows, view_.columns);
  for (int64_t row = 0; row < view_.rows; ++row) {
    std::copy_n(&image[row_offset(row)], row_bytes(), values.row(row).data());
  }
  return values;
}

int64_t DeviceArray::damaged_bytes_around() const {
  std::vector<std::byte> image = read_buffer(nullptr);
  for (int64_t row = 0; row < view_.rows; ++row) std::fill_n(&image[row_offset(row)], row_bytes(), poison);
  return std::ssize(image) - std::ranges::count(image, poison);
}

}  // namespace nybble::harness
