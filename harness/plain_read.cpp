#include "harness/plain_read.hpp"

#include <algorithm>

namespace nybble::harness {

// One byte of each line, asked for well ahead. Both halves are read at once, because some processors serve one stream
// at two thirds of the rate that a kernel gets. Others are slower with more than two.
void plain_read(const void* memory, size_t bytes, int threads) {
  constexpr size_t line = 64;
  constexpr size_t ahead = 4096;
  constexpr size_t worth_threads = size_t{256} << 10;
  const auto* first = static_cast<const char*>(memory);
  const size_t half = bytes / 2;
#pragma omp parallel for schedule(static) num_threads(threads) if (bytes >= worth_threads)
  for (size_t offset = 0; offset < half; offset += line) {
    for (const size_t at : {offset, half + offset}) {
      __builtin_prefetch(first + std::min(at + ahead, bytes));
      [[maybe_unused]] const char byte = static_cast<const volatile char*>(first)[at];
    }
  }
}

}  // namespace nybble::harness
