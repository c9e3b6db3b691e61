// The kernels around a routed product, and their scratch.
#pragma once

#include <cuda_runtime_api.h>

#include <array>

#include "core/routing.hpp"
#include "cuda/common/batches.hpp"
#include "cuda/layout/limits.hpp"

namespace nybble::impl::cuda {

// The products may want batches of different sizes, so each has a table.
struct Sorting {
  static constexpr int max_products = 2;

  static constexpr size_t pair_bytes = max_products * sizeof(Batch) + sizeof(SortedRow) + sizeof(int);
  static constexpr size_t bytes(int64_t pairs) { return round_up<size_t>(pairs * pair_bytes, scratch_alignment); }

  Sorting(std::byte* scratch, int pairs, int experts)
      : tables{reinterpret_cast<Batch*>(scratch), reinterpret_cast<Batch*>(scratch) + pairs},
        rows(reinterpret_cast<SortedRow*>(tables[1] + pairs)),
        places(reinterpret_cast<int*>(rows + pairs)),
        pairs(pairs),
        experts(experts) {}

  // Each expert's first row may start a batch, and so may every `tokens` of the others.
  Batches make_table(int product, int tokens) {
    const int touched = std::min(experts, pairs);
    batch_tokens[product] = tokens;
    capacities[product] = touched + (pairs - touched) / tokens;
    return {tables[product], capacities[product]};
  }

  std::array<Batch*, max_products> tables;
  SortedRow* rows;
  int* places;  // of each pair among the rows; negative if it has no expert
  int pairs;
  int experts;
  std::array<int, max_products> batch_tokens = {1, 1};
  std::array<int, max_products> capacities = {};
};

void load_routing_kernels();

void launch_sort(const RoutedCall& call, const Sorting& sorting, bool pdl, cudaStream_t stream);

// As launch_prepare, with each row in its place and in its expert's order of columns. `is_sorted` if it is there
// already.
View launch_place_rows(const View& x, bool is_sorted, const Weights& w, const Sorting& sorting, std::byte* scratch,
                       bool pdl, cudaStream_t stream);

// Of `sorting` and `lone`, the second counts if it has ids.
void launch_combine(const RoutedCall& call, const Sorting& sorting, const LoneToken& lone, bool pdl,
                    cudaStream_t stream);

}  // namespace nybble::impl::cuda
