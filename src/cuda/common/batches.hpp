// How a routed product reaches the dense kernels: its rows lie sorted by expert, and a table in device memory takes the
// place of cutting M evenly. See moe/routing.cu.
#pragma once

#include <cstdint>

#include "core/arithmetic.hpp"

namespace nybble::impl::cuda {

// Rows that are multiplied together, by one expert.
struct alignas(16) Batch {
  int expert;
  int first_token;
  int tokens;  // 0 after the last batch
};

struct alignas(8) SortedRow {
  int source;  // its row of the caller's x
  int expert;  // negative after the last row
};

struct LoneToken {
  constexpr bool exists(int id) const { return id >= 0 && id < experts; }

  const int* ids = nullptr;
  int experts = 0;
};

struct Batches {
  constexpr int64_t count(int64_t dense_rows, int tokens) const {
    return capacity != 0 ? capacity : ceil_div<int64_t>(dense_rows, tokens);
  }

  const Batch* table = nullptr;     // null for a dense product
  int capacity = 0;                 // the most that any routing makes
  const SortedRow* rows = nullptr;  // for the fallback kernel, if x is still the caller's

  // For the GEMV, in place of a table: each of a lone token's pairs is a batch.
  LoneToken lone = {};
  bool follows_router = false;  // the previous kernel may have written the ids
};

#ifdef __CUDACC__
// A dense product cuts its `rows` into batches of `tokens`. A table is complete before a product starts, but the last
// call's may still be in L1.
__device__ inline Batch batch_at(const Batches& batches, unsigned index, int tokens, int rows) {
  Batch batch{0, static_cast<int>(index) * tokens, min(tokens, rows - static_cast<int>(index) * tokens)};
  if (__builtin_expect(batches.table == nullptr, 1)) return batch;
  [[maybe_unused]] int padding;
  asm volatile("ld.global.cg.v4.s32 {%0, %1, %2, %3}, [%4];"
               : "=r"(batch.expert), "=r"(batch.first_token), "=r"(batch.tokens), "=r"(padding)
               : "l"(batches.table + index));
  return batch;
}
#endif

}  // namespace nybble::impl::cuda
