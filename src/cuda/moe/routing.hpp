// The kernels around a routed product, and their scratch:
//
//   [count] ─▶ sort ─▶ [place rows] ─▶ product ─▶ [place rows] ─▶ product ─▶ combine
//
// A product gathers its own rows, unless they must be converted, weighted or put into another order of columns.
// For a product in FP8, rounding the rows takes the place of that step.
//
// With PDL, each kernel may start before the last has ended. The one after the sort triggers its successor only once
// the sort is over, so all that follow can read the tables, and fetch their experts' weights, without waiting.
//
// A lone token needs no sort. Its kernels read the ids themselves, and the first waits for them.
#pragma once

#include <cuda_runtime_api.h>

#include <array>

#include "core/routing.hpp"
#include "cuda/common/batches.hpp"
#include "cuda/common/round_x.hpp"
#include "cuda/layout/limits.hpp"

namespace nybble::impl::cuda {

// One such CTA fits beside two of the GEMV's.
inline constexpr int small_cta_threads = 128;

// The products may want batches of different sizes, so each has a table.
struct Sorting {
  static constexpr int max_products = 2;
  static constexpr int product_queues = 2;  // for its launch, and for that of a table's remainders
  static constexpr int queues = max_products * product_queues;
  static constexpr int cta_pairs = 4096;  // that one CTA of the sort takes

  // Each CTA's counts take at most one byte for each of its pairs. A lone CTA keeps its own.
  static_assert(max_experts * sizeof(uint16_t) * 2 <= cta_pairs);
  static constexpr size_t pair_bytes = max_products * sizeof(Batch) + sizeof(SortedRow) + sizeof(int) + 1;
  static constexpr size_t bytes(int64_t pairs) {
    return round_up<size_t>(pairs * pair_bytes + queues * sizeof(unsigned), scratch_alignment);
  }

  Sorting(std::byte* scratch, const Routes& routes, int experts)
      : pairs(static_cast<int>(routes.pairs())),
        ids{routes.ids.data, experts, routes.has_int64_ids()},
        tables{reinterpret_cast<Batch*>(scratch), reinterpret_cast<Batch*>(scratch) + pairs},
        rows(reinterpret_cast<SortedRow*>(tables[1] + pairs)),
        places(reinterpret_cast<int*>(rows + pairs)),
        items_taken(reinterpret_cast<unsigned*>(places + pairs)),
        counts(reinterpret_cast<uint16_t*>(items_taken + queues)) {}

  // Each expert's first row may start a batch, and so may every `tokens` of the others.
  Batches make_table(int product, int tokens) {
    const int touched = std::min(ids.experts, pairs);
    batch_tokens[product] = tokens;
    capacities[product] = touched + (pairs - touched) / tokens;
    return {tables[product], capacities[product], &items_taken[size_t{product_queues} * product]};
  }

  int pairs;
  Ids ids;
  std::array<Batch*, max_products> tables;
  SortedRow* rows;
  int* places;  // of each pair among the rows; negative if it has no expert
  unsigned* items_taken;
  uint16_t* counts;  // [CTA][expert]
  std::array<int, max_products> batch_tokens = {1, 1};
  std::array<int, max_products> capacities = {};
  bool is_lone = false;  // then nothing but `ids` is used, and each pair keeps its place
};

void load_sort_kernels();
void load_place_rows_kernels();
void load_round_rows_kernels();
void load_combine_kernels();

void launch_sort(const RoutedCall& call, const Sorting& sorting, bool pdl, cudaStream_t stream);

// As launch_prepare, for the x of one of the call's products: each row goes to its place, in its expert's order of
// columns.
View launch_place_rows(const RoutedCall& call, int product, const Weights& w, const Sorting& sorting,
                       std::byte* scratch, bool pdl, cudaStream_t stream);

// Returns Batches::rows for the product.
const SortedRow* launch_round_rows(const RoutedCall& call, int product, const Weights& w, const Sorting& sorting,
                                   const RoundedX& rounded, bool pdl, cudaStream_t stream);

void launch_combine(const RoutedCall& call, const Sorting& sorting, bool pdl, cudaStream_t stream);

}  // namespace nybble::impl::cuda
