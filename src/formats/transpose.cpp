// Both transposes go through a small tile, so that memory is read and written in whole cache lines. Rows are often a
// power of two apart, and would evict each other if they were visited word by word.
#include "formats/transpose.hpp"

#include <algorithm>
#include <cstring>

#include "core/arithmetic.hpp"

namespace nybble::impl::formats {
namespace {

template <class Element, int64_t rows, int64_t columns>
using Tile = std::array<std::array<Element, columns>, rows>;

// Dense rows of bytes. Copies to and from a tile stop at the edges.
template <class Byte>
struct Rows {
  Byte* data;
  int64_t count;
  int64_t row_bytes;

  template <class Line>
  void read(int64_t row, int64_t offset, Line& line) const {
    if (row < count) copy(line.data(), data + row * row_bytes + offset, row_bytes - offset, sizeof line);
  }
  template <class Line>
  void write(int64_t row, int64_t offset, const Line& line) const {
    if (row < count) copy(data + row * row_bytes + offset, line.data(), row_bytes - offset, sizeof line);
  }

 private:
  // Two calls, because one of constant length becomes a few vector moves.
  static void copy(void* to, const void* from, size_t bytes_left, size_t line_bytes) {
    bytes_left >= line_bytes ? std::memcpy(to, from, line_bytes) : std::memcpy(to, from, bytes_left);
  }
};

using Source = Rows<const uint8_t>;
using Target = Rows<uint8_t>;

template <class Element>
void transpose_tiles(const Source& from, const Target& to, const Threads& threads) {
  constexpr int64_t side = 32;
  constexpr int64_t size = sizeof(Element);
  threads.for_each(ceil_div(to.count, side), side * from.count, [&](int64_t strip) {
    Tile<Element, side, side> tile{};
    for (int64_t first = 0; first < from.count; first += side) {
      for (int64_t row = 0; row < side; ++row) from.read(first + row, strip * side * size, tile[row]);
      for (int64_t column = 0; column < side; ++column) {
        std::array<Element, side> line;
        for (int64_t row = 0; row < side; ++row) line[row] = tile[row][column];
        to.write(strip * side + column, first * size, line);
      }
    }
  });
}

constexpr int64_t line_words = 16;
using Line = std::array<uint32_t, line_words>;

// Exchanges the two off-diagonal corners of every square of 2 * distance nibbles. Doing that for distances 4, 2 and 1
// transposes the 8 x 8 nibbles in each column of words.
template <int distance, uint32_t low_halves>
void swap_corners(std::array<Line, 8>& lines) {
  for (int row = 0; row < 8; ++row) {
    if ((row & distance) != 0) continue;
    for (int64_t word = 0; word < line_words; ++word) {
      const uint32_t difference = (lines[row][word] >> 4 * distance ^ lines[row + distance][word]) & low_halves;
      lines[row][word] ^= difference << 4 * distance;
      lines[row + distance][word] ^= difference;
    }
  }
}

}  // namespace

void transpose_elements(const Tensor& from, std::span<uint8_t> to, const Threads& threads) {
  const int64_t rows = from.shape[0];
  const int64_t n = from.shape[1];
  const Source source{from.data, rows, static_cast<int64_t>(from.bytes) / rows};
  const Target target{to.data(), n, std::ssize(to) / n};
  if (source.row_bytes == 2 * n) return transpose_tiles<uint16_t>(source, target, threads);
  transpose_tiles<uint32_t>(source, target, threads);
}

void transpose_nibbles(const void* from, int64_t rows, int64_t n, const NibbleOrder& order, std::span<uint8_t> to,
                       const Threads& threads) {
  constexpr int64_t side = 8 * line_words;
  const Source source{static_cast<const uint8_t*>(from), rows, 4 * ceil_div<int64_t>(n, 8)};
  const Target target{to.data(), n, std::ssize(to) / n};
  threads.for_each(ceil_div(n, side), side * rows, [&](int64_t strip) {
    Tile<uint32_t, side, line_words> tile{};
    for (int64_t first = 0; first < rows; first += side) {
      for (int64_t band = 0; band < line_words; ++band) {
        std::array<Line, 8> lines{};
        for (int64_t row = 0; row < 8; ++row) source.read(first + 8 * band + row, strip * side / 2, lines[row]);
        swap_corners<4, 0x0000ffff>(lines);
        swap_corners<2, 0x00ff00ff>(lines);
        swap_corners<1, 0x0f0f0f0f>(lines);
        for (int nibble = 0; nibble < 8; ++nibble) {
          for (int64_t word = 0; word < line_words; ++word) tile[8 * word + order[nibble]][band] = lines[nibble][word];
        }
      }
      for (int64_t column = 0; column < side; ++column) target.write(strip * side + column, first / 2, tile[column]);
    }
  });
}

}  // namespace nybble::impl::formats
