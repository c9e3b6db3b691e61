// What the host hands to the GEMM kernel.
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
  bool bulk_copies;
  bool stores_plainly;  // see epilogue.cuh
  View x;
  Epilogue epilogue;
  Batches batches;
  CUtensorMap x_map;  // only for bulk copies of x
};

// A shape's kernels, by family and by whether x is f16. Null where there is none.
struct GemmKernels {
  using Kernel = void (*)(GemmCall);
  using BySize = std::array<Kernel, 2>;  // first where no group ends inside a chunk

  std::array<BySize, 2> zero_point = {};
  std::array<BySize, 2> fused_scales = {};
  std::array<Kernel, 2> offset = {};
  std::array<Kernel, 2> table = {};
};

template <int Shape>
GemmKernels instantiate_gemm();

}  // namespace nybble::impl::cuda
