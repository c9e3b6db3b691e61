// What the host hands to the GEMM.
#pragma once

#include <cuda.h>

#include "core/operation.hpp"
#include "cuda/common/batches.hpp"
#include "cuda/plan/gemm_plan.hpp"

namespace nybble::impl::cuda {

struct GemmCall {
  Weights w;
  GemmPlan plan;
  GemmGeometry geometry;
  bool uses_tma;
  bool stores_plainly;  // see epilogue.cuh
  View x;
  Epilogue epilogue;
  Batches batches;
  CUtensorMap x_tensor_map;  // only for TMA copies of x
};

// A shape's kernels, by family and by whether x is f16. Null where there is none.
struct GemmKernels {
  using GemmKernel = void (*)(GemmCall);
  using BySize = std::array<GemmKernel, 2>;  // first where no group ends inside a chunk

  std::array<BySize, 2> zero_point = {};
  std::array<BySize, 2> fused_scales = {};
  std::array<GemmKernel, 2> offset = {};
  std::array<GemmKernel, 2> table = {};
};

template <int Shape>
GemmKernels instantiate_gemm();

}  // namespace nybble::impl::cuda
