#include "harness/plain_read.hpp"

#include <algorithm>

namespace nybble::harness {

// One byte of each line, asked for well ahead.
void plain_read(const void* memory, size_t bytes, int threads) {
  constexpr size_t line = 64;
  constexpr size_t ahead = 8192;
  constexpr size_t worth_threads = size_t{256} << 10;
  const auto* first = static_cast<const char*>(memory);
#pragma omp parallel for schedule(static) num_threads(threads) if (bytes >= worth_threads)
  for (size_t at = 0; at < bytes; at += line) {
    __builtin_prefetch(first + std::min(at + ahead, bytes));
    [[maybe_unused]] const char byte = static_cast<const volatile char*>(first)[at];
  }
}

}  // namespace nybble::harness
