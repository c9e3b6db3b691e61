// Transposes in 16-byte vectors, which every CPU has.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "core/dtype.hpp"

namespace nybble::impl {

inline constexpr size_t vector_bytes = 16;

template <class Value>
struct Lanes {
  static constexpr size_t count = vector_bytes / sizeof(Value);
  typedef Value Vector __attribute__((vector_size(vector_bytes)));

  // Alternates the lanes of a and b, from `first` on.
  template <size_t first, size_t... lane>
  static Vector zip(Vector a, Vector b, std::index_sequence<lane...> /*lanes*/) {
    return __builtin_shufflevector(a, b, (first + lane / 2 + lane % 2 * count)...);
  }

  Vector values;
};

// Transposes a matrix of `rows` rows that fills these vectors. Interleaving its two halves rotates the bits of
// every index by one place, so one interleaving for each bit of a row's number exchanges row and column.
template <size_t rows, class Value, size_t vectors>
[[gnu::always_inline]] inline void transpose(std::array<Lanes<Value>, vectors>& matrix) {
  static_assert(std::has_single_bit(rows) && std::has_single_bit(vectors) && vectors > 1);
  using L = Lanes<Value>;
  constexpr std::make_index_sequence<L::count> lanes;
  const auto before = matrix;
#pragma GCC unroll 8
  for (size_t i = 0; i < vectors / 2; ++i) {
    matrix[2 * i].values = L::template zip<0>(before[i].values, before[i + vectors / 2].values, lanes);
    matrix[2 * i + 1].values = L::template zip<L::count / 2>(before[i].values, before[i + vectors / 2].values, lanes);
  }
  if constexpr (rows > 2) transpose<rows / 2>(matrix);
}

// From [rows, columns] values to [columns, rows]. Strides are in values, and nothing need be aligned.
template <class Value>
void transpose(const void* from, int64_t from_stride, int64_t rows, int64_t columns, void* to, int64_t to_stride) {
  constexpr int64_t side = Lanes<Value>::count;
  const auto source = [=](int64_t row, int64_t column) {
    return static_cast<const std::byte*>(from) + (row * from_stride + column) * sizeof(Value);
  };
  const auto target = [=](int64_t row, int64_t column) {
    return static_cast<std::byte*>(to) + (column * to_stride + row) * sizeof(Value);
  };
  const int64_t whole_rows = rows / side * side;
  const int64_t whole_columns = columns / side * side;
  for (int64_t column = 0; column < whole_columns; column += side) {
    for (int64_t row = 0; row < whole_rows; row += side) {
      std::array<Lanes<Value>, side> square;
      for (int64_t i = 0; i < side; ++i) square[i] = load_unaligned<Lanes<Value>>(source(row + i, column));
      transpose<side>(square);
      for (int64_t i = 0; i < side; ++i) store_unaligned(target(row, column + i), 0, square[i]);
    }
  }
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = row < whole_rows ? whole_columns : 0; column < columns; ++column) {
      store_unaligned(target(row, column), 0, load_unaligned<Value>(source(row, column)));
    }
  }
}

// Exchanges the high nibble of each byte of `a` with the low nibble of the same byte of `b`.
template <class Value>
void swap_nibbles(Lanes<Value>& a, Lanes<Value>& b) {
  const auto difference = (a.values >> 4 ^ b.values) & static_cast<Value>(0x0f0f0f0f0f0f0f0f);
  a.values ^= difference << 4;
  b.values ^= difference;
}

}  // namespace nybble::impl
