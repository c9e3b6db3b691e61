#pragma once

#include <cstddef>
#include <cstdint>

#include "core/dtype.hpp"

namespace nybble::impl {

// A matrix in the caller's memory. Kernels take it by value.
struct View {
  std::byte* data = nullptr;  // the first element
  DType dtype = DType::f32;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t row_stride = 0;  // in elements

  constexpr bool empty() const { return rows == 0 || columns == 0; }
  constexpr std::byte* row(int64_t index) const { return data + index * row_stride * size_of(dtype); }
  constexpr View slice_rows(int64_t first, int64_t count) const {
    return {row(first), dtype, count, columns, row_stride};
  }

  bool operator==(const View&) const = default;
};

enum class Types { kernel, with_f64 };

// Checks all that can be checked of a view by itself. `name` is what messages call it.
View make_view(const char* name, const nybble_view& view, Types accepted);

// Any stretch of memory, for testing overlap. It covers whole 16-bit elements.
View memory_view(void* data, size_t bytes);

void require_shape(const char* name, const View& view, int64_t rows, int64_t columns);
void require_writable(const char* name, const View& view);

// Whether any byte belongs to both. Views whose rows merely interleave do not overlap.
bool overlap(const View& a, const View& b);

void convert(const View& from, const View& to);

}  // namespace nybble::impl
