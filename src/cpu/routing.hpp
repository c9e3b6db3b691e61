#pragma once

#include "core/routing.hpp"
#include "cpu/job.hpp"

namespace nybble::impl::cpu {

size_t routing_bytes(const PackedMatrix& first, int64_t pairs, DType x_type);

// There is a kernel for each stage.
void multiply_routed(std::span<const Kernel* const> kernels, const RoutedCall& call, const MatmulOptions& options);

}  // namespace nybble::impl::cpu
