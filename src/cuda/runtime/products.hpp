// Plans a product, and launches its kernels one after another. The caller makes the GPU current.
#pragma once

#include <cuda_runtime_api.h>

#include "core/packed.hpp"
#include "cuda/common/batches.hpp"
#include "cuda/plan/plan.hpp"

namespace nybble::impl::cuda {

Weights weights_of(const PackedMatrix& w, const MatmulOptions& options = {});

// A kernel that touches a host address takes the caller's whole context down with it, so it is worth asking first.
void require_address(const DeviceInfo& device, const char* name, const void* pointer, void* stream);

class Products {
 public:
  // Loads the kernels.
  explicit Products(DeviceInfo device);

  const Gpu& gpu() const { return gpu_; }

  // As in Device.
  void matmul(const View& x, const PackedMatrix& w, const Epilogue& epilogue, const MatmulOptions& options) const;
  void multiply_routed(const RoutedCall& call, const MatmulOptions& options) const;
  size_t scratch_bytes(const PackedMatrix& w, int64_t max_m, const MatmulOptions& options) const;
  bool would_use_scratch(const View& x, const PackedMatrix& w, const Epilogue& epilogue, MatmulOptions options) const;

  Plan plan(const View& x, const PackedMatrix& w, const Epilogue& epilogue, const MatmulOptions& options) const;
  Plan routed_plan(const View& x, int64_t choices, const PackedMatrix& w, const MatmulOptions& options) const;

 private:
  bool needs_all_scratch(const View& x, const PackedMatrix& w, const MatmulOptions& options) const;

  // These two leave FP8 out of the options where it cannot be had.
  MatmulOptions within_gpu(MatmulOptions options) const;
  MatmulOptions granted(const View& x, const PackedMatrix& w, MatmulOptions options) const;

  Arch arch_for(const PackedMatrix& w) const;
  Plan plan_for(const Problem& problem, const PackedMatrix& w) const;

  void multiply(const View& x, const PackedMatrix& w, const Epilogue& epilogue, const MatmulOptions& options) const;
  void multiply_widened(const View& x, const PackedMatrix& w, const Epilogue& epilogue, MatmulOptions options) const;
  void launch_product(const View& x, const float* x_scales, Weights w, const Epilogue& epilogue, Batches batches,
                      const Plan& plan, std::byte* slice_sums, bool pdl, cudaStream_t stream) const;

  DeviceInfo device_;
  Gpu gpu_{};
  bool has_fp8_ = false;
};

}  // namespace nybble::impl::cuda
