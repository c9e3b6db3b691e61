// The GEMV: the tensor-core kernel for a few tokens, where the time is that of reading the weights once.
//
// A CTA has three kinds of warp, around a pipeline in shared memory:
//
//   the first      produce weights, under PDL even before the previous kernel ends    producer.cuh
//   the next few   wait for that kernel, and then produce x                           producer.cuh
//   the rest       consume: they dequantize and multiply                              consumer.cuh
//
// Then split_k.cuh adds up the warps and the cluster, and writes y. plan/gemv_plan.hpp says who takes what.
#include <array>

#include "cuda/common/blob_guard.cuh"
#include "cuda/common/spread.cuh"
#include "cuda/driver/tensor_map.hpp"
#include "cuda/gemv/consumer.cuh"
#include "cuda/gemv/launch.hpp"
#include "cuda/gemv/producer.cuh"
#include "cuda/gemv/queued_kernel.cuh"
#include "cuda/gemv/split_k.cuh"
#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/pdl.cuh"
#include "cuda/ptx/warp.cuh"

namespace nybble::impl::cuda {
namespace {

// Only once the previous kernel has left every SM, or the next one's CTAs would land unevenly.
[[maybe_unused]] __device__ void trigger_next_kernel() {
  ptx::pdl_wait();
  ptx::pdl_trigger();
}

// Two of the largest CTAs fit an SM: one of this call, and one of the next that is already fetching. On other GPUs
// than sm_90, that leaves too few registers for wide codes with offsets.
template <class Codec, int XTiles>
constexpr int most_registers =
    !is_sm_90 && XTiles > 1 && Codec::Codes::bits > 4 && Codec::family == Family::offset ? 128 : gemv_registers;

template <class Dequantizer, int XTiles>
__global__ void __maxnreg__((most_registers<typename Dequantizer::Codec, XTiles>))
    gemv_kernel(const __grid_constant__ GemvCall call) {
#if __CUDA_ARCH__ >= 800
  using Operand = typename Dequantizer::Operand;
  extern __shared__ __align__(128) std::byte memory[];
  const ptx::SharedAddress shared = ptx::pinned(ptx::shared_address(memory));
  const int warp = ptx::pinned(threadIdx.x / warp_lanes);
  const int lane = threadIdx.x % warp_lanes;
  const WorkItem item = item_of_cta(call);
  const CtaWork work(call, item);
  if (work.tokens == 0) return ptx::pdl_wait();  // so that this kernel ends after that one
  const auto reducer = [&] { return GemvReducer<XTiles>(call, recall_work(call, shared), shared, lane); };

  prefetch_stages(call, work, warp, 0, 1);
  wait_for_blob(call.w, [&] { prefetch_stages(call, work, warp, 1, call.plan.stages); });
  start_pipeline(call, work, shared, warp, lane);
  if (threadIdx.x == blockDim.x - 1) {
    item.store(shared + notes_offset);
    if (!call.plan.in_scratch) GemvReducer<XTiles>(call, work, shared, lane).init_barrier();
  }
  __syncthreads();
  // From here on, the other CTAs can be sent sums.
  if (call.plan.split_k > 1 && !call.plan.in_scratch) ptx::sync_cluster();

  if (warp >= call.geometry.warps) return hold_sm();

  const int producer_warps = call.geometry.producer_warps;
  if (warp >= producer_warps + call.geometry.consumer_warps) {
    // Only helps to write y.
  } else if (warp >= producer_warps) {
    const ptx::SharedAddress lookups = shared + call.geometry.lookups_offset;
    const WarpWork part(call, warp);
    const Dequantizer dequantizer(call.w, work.expert, work.first_strip + part.strip, ptx::pinned_lane(), lookups);
    SharedLookups::fill<Operand, typename Dequantizer::Codec>(
        call.w, lookups, threadIdx.x - producer_warps * warp_lanes, call.geometry.consumer_warps * warp_lanes);
    if (call.plan.triggers_pdl_early) trigger_next_kernel();
    float totals[strip_tiles][XTiles][4] = {};
    if (part.strip < work.strips) {
      Pipeline pipeline = pipeline_of(call, shared);
      GemvConsumer<Dequantizer, XTiles>(call, dequantizer, ptx::pinned_lane()).run(work, part, pipeline, totals);
    }
    // Worked out again, because the loop has no registers to spare for keeping it.
    const WarpWork same_part(call, threadIdx.x / warp_lanes);
    if (call.plan.in_scratch) return reducer().store_slice(same_part, totals, Operand::unit);
    reducer().push(same_part, totals);
  } else {
    const int x_warp = warp - call.plan.weight_warps;
    if (x_warp < 0) {
      const StampCheck stamp(call.w, warp == 0);
      copy_weights(call, work, shared, threadIdx.x);
      stamp.require();
    } else if (ptx::has_tma && call.plan.tma_x) {
      if (x_warp == 0 && ptx::elect_one()) copy_activations_by_tma(call, work, pipeline_of(call, shared));
      __syncwarp();
    } else if (!call.plan.gather_x) {
      Pipeline pipeline = pipeline_of(call, shared);
      copy_activations(call, work, pipeline, x_warp * warp_lanes + lane);
    } else if (std::is_same_v<Operand, BF16> && call.x.dtype == DType::f32) {
      gather_activations<float>(call, work, pipeline_of(call, shared), x_warp, lane);
    } else {
      gather_activations<uint16_t>(call, work, pipeline_of(call, shared), x_warp, lane);
    }
    // As this kernel's last copies go out, so that the next one's first keep the memory busy while this one ends.
    if (warp <= 1) trigger_next_kernel();
    ptx::cp_async_wait_all();
    if (call.plan.spreads || call.plan.in_scratch) return;
  }
  // Warps that are idle come first, so that they stand ready when the sums come.
  const int writers = call.plan.spreads ? max_consumer_warps * warp_lanes : blockDim.x;
  const int writer = call.plan.spreads ? call.geometry.warps * warp_lanes - 1 - threadIdx.x : threadIdx.x;
  reducer().write_outputs(writer, writers, Operand::unit);
#endif
}

using GemvKernel = void (*)(GemvCall);

struct GemvKernels {
  Family family;
  int bits;
  int sum_steps;
  std::array<GemvKernel, 6> kernels;  // for f16 and then bf16: with one tile of x, with two, and with a queue
};

template <class Codec, int SumSteps>
constexpr GemvKernels kernels_with{
    Codec::family,
    Codec::Codes::bits,
    SumSteps,
    {gemv_kernel<GemvDequantizer<Codec, F16, SumSteps>, 1>, gemv_kernel<GemvDequantizer<Codec, F16, SumSteps>, 2>,
     queued_gemv_kernel<GemvDequantizer<Codec, F16, SumSteps>>, gemv_kernel<GemvDequantizer<Codec, BF16, SumSteps>, 1>,
     gemv_kernel<GemvDequantizer<Codec, BF16, SumSteps>, 2>,
     queued_gemv_kernel<GemvDequantizer<Codec, BF16, SumSteps>>}};

// One for each result of sum_steps.
// clang-format off
constexpr std::array all_kernels{
    kernels_with<ZeroPointCodec<4>, 1>, kernels_with<ZeroPointCodec<4>, 2>,
    kernels_with<ZeroPointCodec<4>, 4>, kernels_with<ZeroPointCodec<4>, 8>,
    kernels_with<OffsetCodec<4>, 1>, kernels_with<OffsetCodec<4>, 2>,
    kernels_with<OffsetCodec<4>, 4>, kernels_with<OffsetCodec<4>, 8>,
    kernels_with<TableCodec<4>, 1>, kernels_with<TableCodec<4>, 2>,
    kernels_with<FloatCodec<4>, 2>, kernels_with<FloatCodec<4>, 8>,
    kernels_with<OffsetCodec<5>, 2>,
    kernels_with<ZeroPointCodec<6>, 1>,
    kernels_with<OffsetCodec<6>, 1>, kernels_with<OffsetCodec<6>, 4>,
    kernels_with<ZeroPointCodec<8>, 1>, kernels_with<ZeroPointCodec<8>, 2>, kernels_with<ZeroPointCodec<8>, 8>,
    kernels_with<OffsetCodec<8>, 1>, kernels_with<OffsetCodec<8>, 4>,
    kernels_with<FloatCodec<8>, 1>, kernels_with<FloatCodec<8>, 2>, kernels_with<FloatCodec<8>, 8>};
// clang-format on

GemvKernel choose_kernel(const GemvCall& call) {
  const Layout& layout = call.w.layout;
  const auto* found = std::ranges::find_if(all_kernels, [&, steps = sum_steps(layout)](const GemvKernels& one) {
    return one.family == layout.codec_family() && one.bits == layout.code_bits && one.sum_steps == steps;
  });
  const int kind = call.plan.is_queued ? 2 : call.geometry.x_rows > operand_rows ? 1 : 0;
  return all_kernels.at(found - all_kernels.begin()).kernels[(call.x.dtype == DType::f16 ? 0 : 3) + kind];
}

}  // namespace

void load_gemv_kernels(int max_shared_bytes) {
  for (const GemvKernels& row : all_kernels) {
    for (const GemvKernel kernel : row.kernels) allow_shared_bytes(kernel, max_shared_bytes);
  }
}

void launch_gemv(const View& x, const Weights& w, const Epilogue& epilogue, const Batches& batches, const Plan& plan,
                 std::byte* slice_sums, int sms, bool pdl, cudaStream_t stream) {
  const GemvPlan& gemv = plan.gemv;
  const GemvGeometry geometry(w.layout, x.dtype, gemv);
  const GemvCall call{
      .w = w,
      .plan = gemv,
      .geometry = geometry,
      .uses_tma = has_tma(plan.arch),
      .x = x,
      .epilogue = epilogue,
      .batches = batches,
      .slices = gemv.in_scratch ? SliceSums(slice_sums, x, w.layout, gemv.split_k) : SliceSums{},
      .x_tensor_map = gemv.tma_x ? make_x_tensor_map(x, geometry.x_pitch, geometry.x_rows, CU_TENSOR_MAP_SWIZZLE_NONE)
                                 : CUtensorMap{}};
  const int64_t passes = batches.count(x.rows, gemv.tokens);
  launch(choose_kernel(call),
         {.grid = gemv.is_queued ? dim3(std::min<int64_t>(geometry.n_blocks * passes, gemv_ctas_per_sm * sms))
                                 : dim3(geometry.n_blocks * gemv.split_k, passes),
          .cluster = dim3(gemv.in_scratch ? 1 : gemv.split_k),
          .threads = call.geometry.warps * warp_lanes,
          .spreads = gemv.spreads,
          .shared_bytes = gemv.shared_bytes,
          .pdl = pdl,
          .stream = stream},
         call);
  if (gemv.in_scratch) launch_add_slices(call.slices, gemv.split_k, x, w.layout, epilogue, stream);
}

}  // namespace nybble::impl::cuda
