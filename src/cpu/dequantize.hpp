#pragma once

#include "core/packed.hpp"

namespace nybble::impl::cpu {

void dequantize(const PackedMatrix& w, const View& weights, const Threads& threads);

}  // namespace nybble::impl::cpu
