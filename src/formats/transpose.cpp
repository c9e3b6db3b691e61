// Both transposes go through a block that fits the L2 cache, so that memory is read and written in runs of many
// cache lines. Rows of a file are often a power of two apart, and would evict each other if read where they lie.
#include "formats/transpose.hpp"

#include <algorithm>
#include <cstring>
#include <memory>

#include "core/arithmetic.hpp"
#include "core/transpose.hpp"

namespace nybble::impl::formats {
namespace {

constexpr int64_t cache_line = 64;
constexpr int64_t rows_ahead = 8;

// Runs this short and far apart end before the CPU's own prefetcher has noticed them.
void prefetch(const uint8_t* first, int64_t bytes) {
  for (int64_t i = 0; i < bytes; i += cache_line) __builtin_prefetch(first + i);
}

// fetch(row, first, count, to) gives values of the source, and may write up to a cache line past them.
template <class Value, class Fetch>
void transpose_blocks(int64_t rows, int64_t columns, const Fetch& fetch, std::span<uint8_t> to,
                      const Threads& threads) {
  constexpr int64_t size = sizeof(Value);
  constexpr int64_t side = size == 1 ? 512 : 256;
  constexpr int64_t block_rows = Lanes<Value>::count;
  const int64_t stride = round_up(std::min(side, columns), cache_line) + cache_line / size;
  const int64_t to_row_bytes = std::ssize(to) / columns;
  rows = std::min(rows, ceil_div(to_row_bytes, size));
  threads.for_each(ceil_div(columns, side), side * rows, [&](int64_t strip) {
    const auto block = std::make_unique_for_overwrite<Value[]>(std::min(side, rows) * stride);
    std::array<std::array<Value, side>, block_rows> lines;
    const int64_t column = strip * side;
    const int64_t width = std::min(side, columns - column);
    for (int64_t row = 0; row < rows; row += side) {
      const int64_t height = std::min(side, rows - row);
      for (int64_t i = 0; i < height; ++i) fetch(row + i, column, width, &block[i * stride]);
      const int64_t run = std::min(height * size, to_row_bytes - row * size);
      for (int64_t first = 0; first < width; first += block_rows) {
        const int64_t count = std::min(block_rows, width - first);
        uint8_t* start = &to[(column + first) * to_row_bytes + row * size];
        for (int64_t i = 0; i < count; ++i) prefetch(start + i * to_row_bytes, run);
        transpose<Value>(&block[first], stride, height, count, lines.data(), side);
        for (int64_t i = 0; i < count; ++i) std::memcpy(start + i * to_row_bytes, lines[i].data(), run);
      }
    }
  });
}

template <class Value>
void transpose_values(const Tensor& from, std::span<uint8_t> to, const Threads& threads) {
  const int64_t n = from.shape[1];
  const auto fetch = [&](int64_t row, int64_t first, int64_t count, Value* values) {
    const auto address = [&](int64_t at) { return from.data + (at * n + first) * sizeof(Value); };
    prefetch(address(std::min(row + rows_ahead, from.shape[0] - 1)), count * sizeof(Value));
    std::memcpy(values, address(row), count * sizeof(Value));
  };
  transpose_blocks<Value>(from.shape[0], n, fetch, to, threads);
}

using Words = Lanes<uint32_t>;

// Exchanges the bits of `mask` with those `distance` above them.
void swap_fields(Words& words, int distance, uint32_t mask) {
  const auto difference = (words.values >> distance ^ words.values) & mask;
  words.values ^= difference | difference << distance;
}

// Two rows of 32 nibbles become one of 32 bytes.
std::array<Lanes<uint8_t>, 2> pair_up(std::array<Words, 2> rows, NibbleOrder order) {
  swap_nibbles(rows[0], rows[1]);
  if (order == NibbleOrder::evens_then_odds) {
    // The bytes of a word are now outputs 0, 4, 1, 5 in one vector and 2, 6, 3, 7 in the other.
    for (Words& words : rows) swap_fields(words, 8, 0x0000ff00);
    auto pairs = std::bit_cast<std::array<Lanes<uint16_t>, 2>>(rows);
    transpose<2>(pairs);
    return std::bit_cast<std::array<Lanes<uint8_t>, 2>>(pairs);
  }
  auto bytes = std::bit_cast<std::array<Lanes<uint8_t>, 2>>(rows);
  transpose<2>(bytes);
  return bytes;
}

}  // namespace

void transpose_elements(const Tensor& from, std::span<uint8_t> to, const Threads& threads) {
  if (from.bytes == 2 * from.elements()) return transpose_values<uint16_t>(from, to, threads);
  transpose_values<uint32_t>(from, to, threads);
}

void transpose_nibbles(const void* from, int64_t rows, int64_t n, NibbleOrder order, std::span<uint8_t> to,
                       const Threads& threads) {
  const int64_t row_bytes = 4 * ceil_div<int64_t>(n, 8);
  const auto words_at = [=](int64_t row, int64_t offset) {
    Words words{};
    if (row == rows) return words;
    const auto* start = static_cast<const uint8_t*>(from) + row * row_bytes + offset;
    if (row_bytes - offset >= int64_t{sizeof words}) return load_unaligned<Words>(start);
    std::memcpy(&words, start, row_bytes - offset);
    return words;
  };
  const auto fetch = [=](int64_t pair, int64_t first, int64_t count, uint8_t* bytes) {
    for (const int64_t row : {2 * pair, 2 * pair + 1}) {
      prefetch(static_cast<const uint8_t*>(from) + std::min(row + rows_ahead, rows - 1) * row_bytes + first / 2,
               count / 2);
    }
    for (int64_t i = 0; i < count; i += 2 * vector_bytes) {
      const int64_t offset = (first + i) / 2;
      store_unaligned(bytes + i, 0, pair_up({words_at(2 * pair, offset), words_at(2 * pair + 1, offset)}, order));
    }
  };
  transpose_blocks<uint8_t>(nibble_bytes(rows), n, fetch, to, threads);
}

}  // namespace nybble::impl::formats
