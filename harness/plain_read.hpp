#pragma once

#include <cstddef>

namespace nybble::harness {

// Brings host memory into the processor as fast as it comes: the limit for a product that reads as much.
void plain_read(const void* memory, size_t bytes, int threads);

}  // namespace nybble::harness
