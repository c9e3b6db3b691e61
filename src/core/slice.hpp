// New matrices from the same weights: shards, fused layers, and experts brought to one format and order of rows.
#pragma once

#include <optional>
#include <span>

#include "core/matrix.hpp"

namespace nybble::impl {

QuantizedMatrix slice_n(const QuantizedMatrix& matrix, int64_t begin, int64_t end);
QuantizedMatrix slice_k(const QuantizedMatrix& matrix, int64_t begin, int64_t end);
QuantizedMatrix join(std::span<const QuantizedMatrix* const> parts);

// The narrowest format that holds every expert exactly, with as many groups as any has.
Format stacked_format(std::span<const QuantizedMatrix* const> experts);

// The same weights and groups in such a format; nothing if the matrix has it already.
std::optional<QuantizedMatrix> widen(const QuantizedMatrix& matrix, Format format, const Threads& threads);

// Takes the rows as runs of `width`, and gives every run's first, then every run's second, and so on.
QuantizedMatrix transpose_rows(const QuantizedMatrix& matrix, int64_t width, const Threads& threads);

}  // namespace nybble::impl
