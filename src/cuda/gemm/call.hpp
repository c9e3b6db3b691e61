// What the host hands to the GEMM.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <vector>

#include "core/operation.hpp"
#include "cuda/common/add_slices.hpp"
#include "cuda/common/batches.hpp"
#include "cuda/plan/gemm_plan.hpp"

namespace nybble::impl::cuda {

// The ways to write y, of which the last serves any call. See epilogue.cuh.
enum class Stores : uint8_t { pairs, pairs_with_addends, gated, elements };

struct GemmCall {
  Weights w;
  GemmPlan plan;
  GemmGeometry geometry;
  bool uses_tma;
  Stores stores;
  View x;
  const float* x_scales;  // of RoundedX
  Epilogue epilogue;
  Batches batches;
  SliceSums slices;
  CUtensorMap x_tensor_map;  // only for TMA copies of x
};

struct GemmKernel {
  Family family;
  int bits;
  bool is_f16;     // the weights are dequantized to that, or else to bf16
  bool one_group;  // no group ends inside a chunk
  bool is_fused;   // see ZeroPointCodec::Fused
  void (*function)(GemmCall);
};

// A shape's kernels. Of those that can serve a call, the first is the fastest.
template <int Shape>
std::vector<GemmKernel> instantiate_gemm();

}  // namespace nybble::impl::cuda
