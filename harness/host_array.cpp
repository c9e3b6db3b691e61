#include "harness/host_array.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <stdexcept>

namespace nybble::harness {

HostArray::HostArray(DType dtype, int64_t rows, int64_t columns)
    : dtype_(dtype), rows_(rows), columns_(columns), bytes_(rows * row_bytes()) {}

HostArray::HostArray(DType dtype, const View& from) : HostArray(dtype, from.rows, from.columns) {
  convert(from, view());
}

View HostArray::element(int64_t row, int64_t column) const {
  return {bytes_.data() + row * row_bytes() + column * size_of(dtype_), dtype_, 1, 1};
}

double HostArray::get(int64_t row, int64_t column) const {
  double value = 0;
  convert(element(row, column), {&value, DType::f64, 1, 1});
  return value;
}

void HostArray::set(int64_t row, int64_t column, double value) {
  convert({&value, DType::f64, 1, 1}, element(row, column));
}

void HostArray::fill(double value) {
  const std::vector<double> row(columns_, value);
  convert({row.data(), DType::f64, rows_, columns_, 0}, view());
}

std::vector<double> HostArray::values() const {
  std::vector<double> values(rows_ * columns_);
  convert(view(), {values.data(), DType::f64, rows_, columns_});
  return values;
}

HostArray HostArray::select_rows(std::span<const int64_t> indices) const {
  HostArray selection(dtype_, std::ssize(indices), columns_);
  for (int64_t i = 0; i < selection.rows(); ++i) std::ranges::copy(row(indices[i]), selection.row(i).begin());
  return selection;
}

int64_t HostArray::count_not_finite() const {
  int64_t count = 0;
#pragma omp parallel for reduction(+ : count) if (rows_ * columns_ > 1 << 16)
  for (int64_t row = 0; row < rows_; ++row) count += count_not_finite(row);
  return count;
}

int64_t HostArray::count_not_finite(int64_t row) const {
  return std::ranges::count_if(select_rows(std::array{row}).values(),
                               [](double value) { return !std::isfinite(value); });
}

int64_t count_differences(const HostArray& a, const HostArray& b) {
  if (a.dtype() != b.dtype() || a.rows() != b.rows() || a.columns() != b.columns()) {
    throw std::invalid_argument("only arrays of one type and shape can be compared");
  }
  if (a == b) return 0;
  const size_t size = size_of(a.dtype());
  int64_t differences = 0;
  for (size_t at = 0; at < a.bytes().size(); at += size) {
    if (std::memcmp(&a.bytes()[at], &b.bytes()[at], size) != 0) ++differences;
  }
  return differences;
}

}  // namespace nybble::harness
