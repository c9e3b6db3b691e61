// Kernels want even, consecutive groups. A matrix with a group index (act-order, or a slice through a group) gets
// them by sorting its inputs by group and cutting each group into pieces of one width, padding the last:
//
//   group index    b a b a a b a                 stored columns   a a | a a | b b | b -
//   input          0 1 2 3 4 5 6                 inputs           1 3 | 4 6 | 0 2 | 5 -
//
// Each piece is a group of the stored matrix. Kernels read x through `inputs`, and read 0 for padding.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "core/matrix.hpp"

namespace nybble::impl {

inline constexpr int32_t no_input = -1;

struct ColumnMap {
  std::vector<int32_t> inputs;  // for each stored column, the input that it multiplies, or no_input
  std::vector<int32_t> groups;  // for each stored group, the group that it is a piece of
};

// The matrices of a stack have a map each, or none has.
bool needs_column_map(std::span<const QuantizedMatrix* const> matrices);

// The format in which they are all stored: the one that they have in common, unless they need maps.
Format stored_format(std::span<const QuantizedMatrix* const> matrices, const Format& common);

ColumnMap map_columns(const QuantizedMatrix& matrix, const Format& stored);

QuantizedMatrix to_stored_order(const QuantizedMatrix& matrix, const Format& stored, const ColumnMap& map,
                                const Threads& threads);
QuantizedMatrix to_input_order(const QuantizedMatrix& stored, const Format& original, const ColumnMap& map,
                               const Threads& threads);

}  // namespace nybble::impl
