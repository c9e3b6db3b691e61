// Kernels in plain C++, shaped so that compilers vectorize them.
#pragma once

#include "core/packed.hpp"

namespace nybble::impl::cpu {

void portable_matmul(const View& x, const PackedMatrix& w, const Epilogue& epilogue, const Threads& threads);
void portable_dequantize(const PackedMatrix& w, const View& weights, const Threads& threads);

}  // namespace nybble::impl::cpu
