// .npy files as NumPy writes them, sharing no code with the program.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "harness/host_array.hpp"

namespace nybble::test {

// `shape` is in Python's syntax, such as "(3,)".
std::string npy_header(const std::string& type, const std::string& shape, bool fortran_order = false);
std::string npy_file(std::string header, const std::string& data, int version = 1);
std::string npy_file(const harness::HostArray& values);
std::string data_of(const harness::HostArray& values);

// The values of a file that must have exactly this header. By default the shape is (rows, columns).
harness::HostArray load_npy(const std::filesystem::path& path, DType dtype, int64_t rows, int64_t columns,
                            const std::string& shape = "");

// x * w^T in float64, for dense weights.
harness::HostArray dense_product(const harness::HostArray& x, const std::vector<double>& weights, int64_t n);

}  // namespace nybble::test
