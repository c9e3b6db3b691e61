// How a routed product reaches the dense kernels: its rows are sorted by expert, and a table in device memory takes the
// place of cutting M evenly. See moe/sort.cu.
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

struct alignas(16) SortedRow {
  int source;    // its row of the caller's x
  int expert;    // negative after the last row
  float weight;  // of that row
};

// The caller's ids.
struct Ids {
#ifdef __CUDACC__
  // Negative for an id outside the stack.
  __device__ int expert_of(int pair) const {
    const int64_t id =
        are_int64 ? __ldcg(static_cast<const int64_t*>(data) + pair) : __ldcg(static_cast<const int*>(data) + pair);
    return id >= 0 && id < experts ? static_cast<int>(id) : -1;
  }
#endif

  const void* data = nullptr;
  int experts = 0;
  bool are_int64 = false;
};

struct Batches {
  constexpr bool are_sorted() const { return table != nullptr; }
  constexpr int64_t count(int64_t dense_rows, int tokens) const {
    return capacity != 0 ? capacity : ceil_div<int64_t>(dense_rows, tokens);
  }

  const Batch* table = nullptr;     // null for a dense product
  int capacity = 0;                 // the most that any routing makes
  unsigned* items_taken = nullptr;  // see work_queue.cuh
  const SortedRow* rows = nullptr;  // if x is still the caller's

  Ids lone = {};         // for the GEMV, in place of a table: each of a lone token's pairs is a batch
  bool are_new = false;  // the previous kernel may have written the table or the ids
};

#ifdef __CUDACC__
// A table is complete before a product reads it, but the last call's may still be in L1.
__device__ inline Batch load_batch(const Batches& batches, unsigned index) {
  const int4 words = __ldcg(reinterpret_cast<const int4*>(batches.table + index));
  return {words.x, words.y, words.z};
}

__device__ inline SortedRow load_sorted_row(const SortedRow* row) {
  const int4 words = __ldcg(reinterpret_cast<const int4*>(row));
  return {words.x, words.y, __int_as_float(words.z)};
}

// A dense product cuts its `rows` into batches of `tokens`.
__device__ inline Batch dense_batch(unsigned index, int tokens, int rows) {
  return {0, static_cast<int>(index) * tokens, min(tokens, rows - static_cast<int>(index) * tokens)};
}

// Where in x a row of a batch lies.
__device__ inline int source_row(const Batches& batches, int row) {
  return batches.rows != nullptr ? __ldcg(&batches.rows[row].source) : row;
}
#endif

}  // namespace nybble::impl::cuda
