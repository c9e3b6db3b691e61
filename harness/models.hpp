#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <string_view>

namespace nybble::harness {

struct Shape {
  int64_t n = 0;
  int64_t k = 0;

  auto operator<=>(const Shape&) const = default;
};

struct Model {
  // One rank's part of a dense layer: q/k/v fused, the attention's output, gate/up fused, and down.
  constexpr std::array<Shape, 4> layer_shapes(int64_t shards = 1) const {
    return {{{(queries + 2 * keys) / shards, hidden},
             {hidden, queries / shards},
             {2 * intermediate / shards, hidden},
             {hidden, intermediate / shards}}};
  }

  std::string_view name;
  int64_t hidden;
  int64_t queries;
  int64_t keys;
  int64_t intermediate;
  int64_t experts = 0;
  int64_t choices = 0;
  bool is_gpt_oss = false;  // its experts have biases, and their own gate
};

inline constexpr auto models = std::to_array<Model>({
#include "harness/models.inc"
});

}  // namespace nybble::harness
