// Split-K where a GPU has no clusters. Each K slice's sums go to the caller's scratch, and a second kernel adds them
// up. So no CTA waits for another, and the scratch needs no zeroing.
#pragma once

#include <cuda_runtime_api.h>

#include "core/operation.hpp"
#include "cuda/layout/limits.hpp"

namespace nybble::impl::cuda {

// As slice_sums_bytes counts them.
struct SliceSums {
  SliceSums() = default;
  SliceSums(std::byte* scratch, const View& x, const Layout& layout, int split_k)
      : quads(reinterpret_cast<float4*>(scratch)),
        row_pairs(ceil_div(static_cast<int>(x.rows) * x_rows_per_token(x.dtype), 2)),
        output_pairs(ceil_div(layout.rows, 2)),
        units(reinterpret_cast<float2*>(quad(split_k, 0, 0))) {}

  constexpr float4* quad(int slice, int row_pair, int output_pair) const {
    return quads + (slice * row_pairs + row_pair) * output_pairs + output_pair;
  }

  float4* quads = nullptr;
  int row_pairs = 0;
  int output_pairs = 0;
  float2* units = nullptr;
};

void load_add_slices_kernel();
void launch_add_slices(const SliceSums& slices, int split_k, const View& x, const Layout& layout,
                       const Epilogue& epilogue, cudaStream_t stream);

}  // namespace nybble::impl::cuda
