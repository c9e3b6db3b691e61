// NumPy's .npy files of floats.
#pragma once

#include <nybble/types.hpp>

#include <cstddef>
#include <filesystem>
#include <span>
#include <string_view>
#include <vector>

namespace nybble::cli {

inline constexpr std::string_view npy_magic = "\x93NUMPY";

// In row-major order and this machine's byte order, whatever the file had.
struct NpyArray {
  DType dtype = DType::f32;  // f16, f32 or f64
  std::vector<int64_t> shape;
  std::vector<std::byte> data;

  // The last dimension against all the others. A scalar has no such view.
  View as_matrix() const;
};

NpyArray read_npy(const std::filesystem::path& path);

// `values` are dense, and not bf16, which NumPy lacks. The file appears whole or not at all.
void write_npy(const std::filesystem::path& path, std::span<const int64_t> shape, const View& values);

}  // namespace nybble::cli
