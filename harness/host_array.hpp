#pragma once

#include <nybble/types.hpp>

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace nybble::harness {

constexpr const char* name_of(DType dtype) {
  if (dtype == DType::e4m3) return "e4m3";
  return dtype == DType::f64 ? "f64" : dtype == DType::f32 ? "f32" : dtype == DType::f16 ? "f16" : "bf16";
}

// A dense row-major matrix on the host.
class HostArray {
 public:
  // All zeros.
  HostArray(DType dtype, int64_t rows, int64_t columns);
  // A copy of a host view, rounded to `dtype`.
  HostArray(DType dtype, const View& from);

  DType dtype() const { return dtype_; }
  int64_t rows() const { return rows_; }
  int64_t columns() const { return columns_; }
  size_t row_bytes() const { return columns_ * size_of(dtype_); }

  View view() const { return {bytes_.data(), dtype_, rows_, columns_}; }
  std::span<std::byte> bytes() { return bytes_; }
  std::span<const std::byte> bytes() const { return bytes_; }
  std::span<std::byte> row(int64_t index) { return bytes().subspan(index * row_bytes(), row_bytes()); }
  std::span<const std::byte> row(int64_t index) const { return bytes().subspan(index * row_bytes(), row_bytes()); }

  double get(int64_t row, int64_t column) const;
  void set(int64_t row, int64_t column, double value);
  void fill(double value);
  std::vector<double> values() const;
  HostArray select_rows(std::span<const int64_t> indices) const;

  // How many elements are NaN or infinite.
  int64_t count_not_finite() const;
  int64_t count_not_finite(int64_t row) const;

  // The same type, shape and bits.
  bool operator==(const HostArray&) const = default;

 private:
  View element(int64_t row, int64_t column) const;

  DType dtype_;
  int64_t rows_;
  int64_t columns_;
  std::vector<std::byte> bytes_;
};

// How many elements differ in their bits, between arrays of one type and shape.
int64_t count_differences(const HostArray& a, const HostArray& b);

}  // namespace nybble::harness
