// What the host hands to the GEMM.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <vector>

#include "core/operation.hpp"
#include "cuda/common/batches.hpp"
#include "cuda/plan/gemm_plan.hpp"

namespace nybble::impl::cuda {

// See slices.cuh, and slice_sums_bytes.
struct SliceSums {
  constexpr float4* quad(int slice, int row_pair, int output_pair) const {
    return quads + (slice * row_pairs + row_pair) * output_pairs + output_pair;
  }

  float4* quads;
  float2* units;
  int row_pairs;
  int output_pairs;
};

struct GemmCall {
  Weights w;
  GemmPlan plan;
  GemmGeometry geometry;
  bool uses_tma;
  bool stores_plainly;  // see epilogue.cuh
  View x;
  Epilogue epilogue;
  Batches batches;
  SliceSums slices;
  CUtensorMap x_tensor_map;  // only for TMA copies of x
};

struct GemmKernel {
  Family family;
  int bits;
  bool f16_x;
  bool one_group;  // no group ends inside a chunk
  bool is_fused;   // see ZeroPointCodec::Fused
  void (*function)(GemmCall);
};

// A shape's kernels. Of those that can serve a call, the first is the fastest.
template <int Shape>
std::vector<GemmKernel> instantiate_gemm();

void load_add_slices_kernel();
void launch_add_slices(const GemmCall& call, cudaStream_t stream);

}  // namespace nybble::impl::cuda
