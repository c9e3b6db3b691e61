#include "cuda/driver/tensor_map.hpp"

#include "core/error.hpp"
#include "cuda/driver/entry_points.hpp"
#include "cuda/driver/launch.hpp"
#include "cuda/layout/limits.hpp"

namespace nybble::impl::cuda {
namespace {

// Blackwell's drivers may set bit 85 for a small tensor, and the engine then needs 128 KiB of memory behind its start.
// Clearing it is the remedy in NVIDIA's release notes for 595.71.05.
void mend_for_blackwell(CUtensorMap& map, uint64_t tensor_bytes) {
  if (tensor_bytes >= 128 << 10) return;
  int device = 0;
  int generation = 0;
  check(cudaGetDevice(&device), "describing x");
  check(cudaDeviceGetAttribute(&generation, cudaDevAttrComputeCapabilityMajor, device), "describing x");
  if (generation >= 10 && generation <= 12) map.opaque[1] &= ~(uint64_t{1} << (85 - 64));
}

}  // namespace

CUtensorMap make_x_tensor_map(const View& x, int box_bytes, int box_rows, CUtensorMapSwizzle swizzle) {
  const cuuint64_t rows = x.rows * x_rows_per_token(x.dtype);
  const int column_bytes = size_of(x.dtype) / x_rows_per_token(x.dtype);
  const cuuint64_t sizes[] = {static_cast<cuuint64_t>(x.columns * column_bytes / tma_element_bytes), rows};
  const cuuint64_t pitch = (rows > 1 ? x.row_stride : x.columns) * column_bytes;
  const cuuint32_t box[] = {static_cast<cuuint32_t>(box_bytes / tma_element_bytes), static_cast<cuuint32_t>(box_rows)};
  const cuuint32_t steps[] = {1, 1};
  // A swizzled box is 128 bytes wide, and those after it are wanted next.
  const auto promotion =
      swizzle != CU_TENSOR_MAP_SWIZZLE_NONE ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_NONE;
  CUtensorMap map;
  const CUresult status =
      driver().encode_tensor_map(&map, CU_TENSOR_MAP_DATA_TYPE_UINT64, 2, x.data, sizes, &pitch, box, steps,
                                 CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    fail(NYBBLE_DEVICE_ERROR, "CUDA failed while describing x: error {}", static_cast<int>(status));
  }
  mend_for_blackwell(map, (rows - 1) * pitch + x.columns * column_bytes);
  return map;
}

}  // namespace nybble::impl::cuda
