// Cutting matrices into shards, and joining them into fused layers. No weight changes.
#pragma once

#include <span>

#include "core/matrix.hpp"

namespace nybble::impl {

QuantizedMatrix slice_n(const QuantizedMatrix& matrix, int64_t begin, int64_t end);
QuantizedMatrix slice_k(const QuantizedMatrix& matrix, int64_t begin, int64_t end);
QuantizedMatrix join(std::span<const QuantizedMatrix* const> parts);

}  // namespace nybble::impl
