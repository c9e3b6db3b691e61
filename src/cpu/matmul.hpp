// Shares a product out among threads.
#pragma once

#include "core/packed.hpp"
#include "cpu/job.hpp"

namespace nybble::impl::cpu {

// Those that are wanted, or f32 where the kernel or the matrix's table has no whole numbers.
Activations activations_for(const Kernel& kernel, const Format& stored, Activations wanted);

void matmul(const Kernel& kernel, const View& x, const PackedMatrix& w, int64_t expert, const Epilogue& epilogue,
            const MatmulOptions& options);

}  // namespace nybble::impl::cpu
