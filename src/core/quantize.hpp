#pragma once

#include "core/matrix.hpp"

namespace nybble::impl {

struct QuantizeOptions {
  int64_t group_size = whole_row;
  DType scale_type = DType::f16;
  bool zero_points = false;
  bool search_scales = true;
  View importance = {};  // empty if all inputs are alike
  int code_bits = 4;
};

// Chooses 16 levels for each group, among which is 0, and rounds each weight to the nearest.
QuantizedMatrix quantize(const View& weights, const QuantizeOptions& options, const Threads& threads);

}  // namespace nybble::impl
