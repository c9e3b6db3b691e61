// Products whose rows each go to an expert. Every backend works in the same three steps:
//
//   x ─ one or two products ─▶ a row for each pair, in scratch, in any order ─ combine ─▶ y
//
// A pair is a token and one of its choices.
#pragma once

#include <algorithm>
#include <span>

#include "core/operation.hpp"

namespace nybble::impl {

class Device;
struct PackedMatrix;

inline constexpr int64_t max_experts = 1024;
inline constexpr int64_t max_choices = 1024;

// More are taken in micro-batches. This bounds the scratch, and keeps every grid within its limits.
inline constexpr int64_t max_pairs = 1 << 15;
// The same scratch holds twice as many where x and y have 16 bits.
inline constexpr int64_t max_16_bit_pairs = 2 * max_pairs;

// Of each array in the scratch.
inline constexpr size_t scratch_alignment = 256;

struct RoutedProduct {
  const PackedMatrix* w = nullptr;
  Epilogue epilogue = {};  // its bias has a row for each expert, and its y rows padded to eight elements
};

struct Routes {
  constexpr int64_t pairs() const { return ids.rows * ids.columns; }
  // How many pairs share a row of y.
  constexpr int64_t summed() const { return weights.empty() ? 1 : ids.columns; }
  constexpr bool has_int64_ids() const { return size_of(ids.dtype) == sizeof(int64_t); }

  // The weights that multiply each pair's row of x, and those that multiply its result. One or both are empty.
  constexpr View input_weights() const { return weights_on_input ? weights : View{}; }
  constexpr View result_weights() const { return weights_on_input ? View{} : weights; }

  constexpr Routes slice_tokens(int64_t first, int64_t count) const {
    return {ids.slice_rows(first, count), weights.empty() ? weights : weights.slice_rows(first, count),
            weights_on_input};
  }

  View ids;      // dense [tokens, choices]; they are int32 or int64, and f32 or f64 only gives their size
  View weights;  // empty if y has a row for each pair
  bool weights_on_input = false;  // a pair's row is then x * weight in fp32, rounded to x's type
};

struct RoutedCall {
  // How many pairs share a row of x.
  int64_t sharing_x() const { return routes.pairs() / x.rows; }
  const View& x_of(int product) const { return product == 0 ? x : products[product - 1].epilogue.y; }

  View x;
  Routes routes;
  std::span<RoutedProduct> products;
  Epilogue epilogue;  // without a bias or a gate
};

int64_t micro_batch_tokens(const Device& device, int64_t tokens, int64_t choices, DType x_type, DType y_type);

size_t routed_scratch_bytes(std::span<const RoutedProduct> products, int64_t tokens, int64_t choices, DType x_type,
                            DType y_type);

// Gives the products their places in the scratch, and the device the rest.
void multiply_routed(const RoutedCall& call, const MatmulOptions& options);

}  // namespace nybble::impl
