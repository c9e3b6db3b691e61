// What the host hands to the GEMM kernel.
#pragma once

#include <cuda.h>

#include "core/operation.hpp"
#include "cuda/gemm_plan.hpp"

namespace nybble::impl::cuda {

struct GemmCall {
  CUtensorMap x_map;  // only for bulk copies of x
  Weights w;
  GemmPlan plan;
  GemmGeometry geometry;
  bool bulk_copies;
  bool stores_pairs;  // see gemm_epilogue.cuh
  View x;
  Epilogue epilogue;
};

// A shape's kernels, by their operands. A shape for f32 x has only `bf16`.
struct GemmKernels {
  using BySize = std::array<void (*)(GemmCall), 2>;  // first where no group ends inside a chunk

  BySize f16 = {};
  BySize bf16 = {};
  BySize bf16_without_zeros = {};
};

template <int Shape>
GemmKernels instantiate_gemm();

}  // namespace nybble::impl::cuda
