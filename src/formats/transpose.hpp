// GPTQ and AWQ store a layer with outputs along the rows; a QuantizedMatrix has inputs there.
#pragma once

#include <cstdint>
#include <span>

#include "core/threads.hpp"
#include "formats/tensor.hpp"

namespace nybble::impl::formats {

// In both, `to` is `n` rows of equal length, and each row takes as much of its column as fits.

// From [rows, n] elements of 2 or 4 bytes.
void transpose_elements(const Tensor& from, std::span<uint8_t> to, const Threads& threads);

// Which outputs the eight nibbles of a word hold, from the lowest up.
enum class NibbleOrder { ascending, evens_then_odds };

// From [rows, ceil(n / 8)] words of eight nibbles, which need no alignment.
void transpose_nibbles(const void* from, int64_t rows, int64_t n, NibbleOrder order, std::span<uint8_t> to,
                       const Threads& threads);

}  // namespace nybble::impl::formats
