#pragma once

#include <cstddef>
#include <cstdint>

#include "core/dtype.hpp"

namespace nybble::impl {

// How a device names its memory. An OpenCL buffer is a handle, and a place in it is written as that handle plus the
// offset. Such addresses mean something only beside others of the same buffer.
enum class Addressing { pointers, buffers };

// A range of a device's memory, as the caller named it.
struct Memory {
  std::byte* data() const { return base != nullptr ? static_cast<std::byte*>(base) + offset : nullptr; }

  void* base = nullptr;
  size_t offset = 0;
  size_t bytes = 0;
};

// A matrix in the caller's memory. Kernels take it by value.
struct View {
  std::byte* data = nullptr;  // the first element
  DType dtype = DType::f32;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t row_stride = 0;  // in elements
  void* buffer = nullptr;  // with Addressing::buffers, the one that `data` counts from

  constexpr bool empty() const { return rows == 0 || columns == 0; }
  constexpr std::byte* row(int64_t index) const { return data + index * row_stride * size_of(dtype); }
  // Its address, or its offset in a buffer.
  uintptr_t position() const { return reinterpret_cast<uintptr_t>(data) - reinterpret_cast<uintptr_t>(buffer); }
  constexpr View slice_rows(int64_t first, int64_t count) const {
    return {row(first), dtype, count, columns, row_stride, buffer};
  }

  bool operator==(const View&) const = default;
};

// Those that a view may have: f16, bf16 and f32, and perhaps others.
enum class Types { kernel, with_f64, with_e4m3, all };

// Checks all that can be checked of a view by itself. `name` is what messages call it.
View make_view(const char* name, const nybble_view& view, Types accepted, Addressing addressing);

// Any range of memory, for testing overlap. It covers whole 16-bit elements.
View memory_view(const Memory& memory, Addressing addressing);

void require_shape(const char* name, const View& view, int64_t rows, int64_t columns);
void require_writable(const char* name, const View& view);

// Whether any byte belongs to both. Views whose rows merely interleave do not overlap.
bool overlap(const View& a, const View& b);

void convert(const View& from, const View& to);

}  // namespace nybble::impl
