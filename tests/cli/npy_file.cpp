#include "cli/npy_file.hpp"

#include <fmt/core.h>

#include <cstring>
#include <numeric>
#include <stdexcept>

#include "support/model_files.hpp"
#include "support/temporary_folder.hpp"

namespace nybble::test {
namespace {

using harness::HostArray;

std::string header_of(const HostArray& values, const std::string& shape = "") {
  return npy_header(fmt::format("<f{}", size_of(values.dtype())),
                    shape.empty() ? fmt::format("({}, {})", values.rows(), values.columns()) : shape);
}

}  // namespace

std::string npy_header(const std::string& type, const std::string& shape, bool fortran_order) {
  return fmt::format("{{'descr': '{}', 'fortran_order': {}, 'shape': {}, }}", type, fortran_order ? "True" : "False",
                     shape);
}

std::string npy_file(std::string header, const std::string& data, int version) {
  const size_t length_bytes = version == 1 ? 2 : 4;
  while ((8 + length_bytes + header.size() + 1) % 64 != 0) header += ' ';
  header += '\n';
  return "\x93NUMPY" + bytes_of<uint16_t>(version) + bytes_of(header.size()).substr(0, length_bytes) + header + data;
}

std::string npy_file(const HostArray& values) { return npy_file(header_of(values), data_of(values)); }

std::string data_of(const HostArray& values) {
  return {reinterpret_cast<const char*>(values.bytes().data()), values.bytes().size()};
}

HostArray load_npy(const std::filesystem::path& path, DType dtype, int64_t rows, int64_t columns,
                   const std::string& shape) {
  HostArray values(dtype, rows, columns);
  const std::string file = read_file(path);
  const std::string start = npy_file(header_of(values, shape), "");
  if (!file.starts_with(start) || file.size() != start.size() + values.bytes().size()) {
    throw std::runtime_error(fmt::format("expected {}, but the file has {} bytes and {}", header_of(values, shape),
                                         file.size(), file.substr(10, file.find('}') - 9)));
  }
  if (rows != 0) std::memcpy(values.bytes().data(), &file[start.size()], values.bytes().size());
  return values;
}

HostArray dense_product(const HostArray& x, const std::vector<double>& weights, int64_t n) {
  const int64_t k = x.columns();
  const std::vector<double> inputs = x.values();
  HostArray y(DType::f64, x.rows(), n);
  for (int64_t row = 0; row < x.rows(); ++row) {
    const auto first = inputs.begin() + row * k;
    for (int64_t output = 0; output < n; ++output) {
      y.set(row, output, std::inner_product(first, first + k, weights.begin() + output * k, 0.0));
    }
  }
  return y;
}

}  // namespace nybble::test
