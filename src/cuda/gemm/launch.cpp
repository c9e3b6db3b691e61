// Launches the GEMM, which kernel.cuh describes.
#include <algorithm>
#include <utility>

#include "cuda/driver/tensor_map.hpp"
#include "cuda/gemm/call.hpp"
#include "cuda/gemm/launch.hpp"

namespace nybble::impl::cuda {
namespace {

const std::vector<GemmKernel>& kernels_of(int shape) {
  // Never freed, so that it serves at exit too.
  static const auto& all = *[]<int... Shapes>(std::integer_sequence<int, Shapes...>) {
    return new std::array{instantiate_gemm<Shapes>()...};
  }
  (std::make_integer_sequence<int, gemm_shapes.size()>());
  return all[shape];
}

auto choose_kernel(const GemmCall& call) {
  const std::vector<GemmKernel>& all = kernels_of(call.plan.shape);
  const Layout& layout = call.w.layout;
  const bool is_f16 = call.x.dtype == DType::f16 || call.x.dtype == DType::e4m3;
  const bool may_fuse = call.x.dtype == DType::f16 ? call.w.close_scales : !layout.has_zeros;
  const auto found = std::ranges::find_if(all, [&](const GemmKernel& one) {
    return one.family == layout.codec_family() && one.bits == layout.code_bits && one.is_f16 == is_f16 &&
           (!one.one_group || is_one_group(layout)) && (!one.is_fused || may_fuse);
  });
  return all.at(found - all.begin()).function;
}

bool holds_pairs(const View& view, DType x_type) {
  return view.dtype == x_type && view.columns % 2 == 0 && view.row_stride % 2 == 0 &&
         reinterpret_cast<uintptr_t>(view.data) % 4 == 0;
}

Stores stores_for(const Epilogue& epilogue, DType x_type) {
  const DType type = x_type == DType::e4m3 ? epilogue.y.dtype : x_type;
  if (type == DType::f32 || type != epilogue.y.dtype) return Stores::elements;
  if (epilogue.gate.exists()) return epilogue.gate.has_gate_rows() ? Stores::gated : Stores::elements;
  if (!holds_pairs(epilogue.y, type) || !(epilogue.c.empty() || holds_pairs(epilogue.c, type))) return Stores::elements;
  return epilogue.c.empty() && epilogue.bias.empty() ? Stores::pairs : Stores::pairs_with_addends;
}

}  // namespace

void load_gemm_kernels(int max_shared_bytes, bool with_wgmma) {
  for (int shape = 0; shape < std::ssize(gemm_shapes); ++shape) {
    if (gemm_shapes[shape].wgmma && !with_wgmma) continue;
    for (const GemmKernel& kernel : kernels_of(shape)) allow_shared_bytes(kernel.function, max_shared_bytes);
  }
}

void launch_gemm(const View& x, const float* x_scales, const Weights& w, const Epilogue& epilogue,
                 const Batches& batches, const Plan& plan, std::byte* slice_sums, int sms, bool pdl,
                 cudaStream_t stream) {
  const GemmPlan& gemm = plan.gemm;
  const bool uses_tma = has_tma(plan.arch);
  const GemmGeometry geometry(
      w.layout, batches.are_sorted() ? batches.capacity * gemm_shapes[gemm.shape].block_tokens() : x.rows, gemm);
  const int block_m = geometry.block_tokens * x_rows_per_token(x.dtype);
  const bool in_scratch = gemm.reduction == Reduction::scratch;
  const GemmCall call{
      .w = w,
      .plan = gemm,
      .geometry = geometry,
      .uses_tma = uses_tma,
      .stores = stores_for(epilogue, x.dtype),
      .x = x,
      .x_scales = x_scales,
      .epilogue = epilogue,
      .batches = batches,
      .slices = in_scratch ? SliceSums(slice_sums, x, w.layout, gemm.split_k) : SliceSums{},
      .x_tensor_map = uses_tma && !gemm.gather_x && !batches.are_sorted()
                          ? make_x_tensor_map(x, GemmGeometry::x_pitch, block_m, CU_TENSOR_MAP_SWIZZLE_128B)
                          : CUtensorMap{}};
  const int cta_tiles = call.geometry.cta_tiles;
  const int clusters = gemm.ranks() > 1 ? cta_tiles : std::min(cta_tiles, gemm.ctas_per_sm * sms);
  launch(choose_kernel(call),
         {.grid = dim3(clusters, gemm.ranks()),
          .cluster = dim3(1, in_scratch ? 1 : gemm.ranks()),
          .threads = (1 + gemm.warpgroups) * warpgroup_threads,
          .spreads = gemm.spreads,
          .shared_bytes = gemm.shared_bytes,
          .pdl = pdl,
          .stream = stream},
         call);
  if (in_scratch) launch_add_slices(call.slices, gemm.split_k, x, w.layout, epilogue, stream);
}

}  // namespace nybble::impl::cuda
