#pragma once

#include <cuda_runtime_api.h>

namespace nybble::conformance {

// Copies with a kernel that lets the next one start at once, and writes only long after. Both are aligned to 16 bytes.
cudaError_t copy_late(void* to, const void* from, size_t bytes, cudaStream_t stream);

}  // namespace nybble::conformance
