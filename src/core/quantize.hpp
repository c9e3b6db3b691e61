#pragma once

#include "core/matrix.hpp"

namespace nybble::impl {

struct QuantizeOptions {
  int64_t group_size = whole_row;
  DType scale_type = DType::f16;
  bool zero_points = false;
};

// Rounds each weight to the nearest of 16 levels that span its group's range.
QuantizedMatrix quantize(const View& weights, const QuantizeOptions& options, const Threads& threads);

}  // namespace nybble::impl
