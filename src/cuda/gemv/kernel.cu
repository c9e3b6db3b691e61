// The tensor-core kernel for a few tokens, where the time is that of reading the weights once.
//
// A block has three kinds of warp, around a ring of stages in shared memory:
//
//   warp 0          copies weights, if it may before the previous kernel ends   producer.cuh
//   the next few    wait for that kernel, then copy x                           producer.cuh
//   the rest        multiply                                                    consumer.cuh
//
// Then the sums are added up over warps and the cluster (split_k.cuh). plan/gemv_plan.hpp says who takes what.
#include <array>

#include "cuda/common/blob_guard.cuh"
#include "cuda/driver/tensor_map.hpp"
#include "cuda/gemv/consumer.cuh"
#include "cuda/gemv/launch.hpp"
#include "cuda/gemv/producer.cuh"
#include "cuda/gemv/split_k.cuh"
#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/pdl.cuh"
#include "cuda/ptx/warp.cuh"

namespace nybble::impl::cuda {
namespace {

constexpr int max_block_threads = max_block_warps * warp_lanes;

// Only once the previous kernel has left every multiprocessor, or the next one's blocks would land unevenly.
[[maybe_unused]] __device__ void admit_next_kernel() {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
}

// Two of the largest blocks fit a multiprocessor: one of this call, and one of the next that is already fetching.
template <class Decoder, int XTiles>
__global__ void __launch_bounds__(max_block_threads, 2) decode_kernel(const __grid_constant__ DecodeCall call) {
#if __CUDA_ARCH__ >= 800
  using Operand = typename Decoder::Operand;
  extern __shared__ __align__(128) std::byte memory[];
  const ptx::SharedAddress shared = ptx::pinned(ptx::shared_address(memory));
  const int warp = ptx::pinned(threadIdx.x / warp_lanes);
  const int lane = threadIdx.x % warp_lanes;
  const BlockWork work(call, batch_of_block(call));
  if (work.tokens == 0) return ptx::wait_for_previous_kernel();  // so that this kernel ends after that one
  // The main loop has no registers to spare for keeping the batch.
  const auto reducer = [&] { return Reducer<XTiles>(call, BlockWork(call, recall_batch(shared)), shared, lane); };

  prefetch_stages(call, work, warp, 0, 1);
  wait_for_blob(call.w, [&] { prefetch_stages(call, work, warp, 1, call.plan.stages); });
  start_ring(call, work, shared, warp, lane);
  if (threadIdx.x == blockDim.x - 1) {
    note_batch(work, shared);
    Reducer<XTiles>(call, work, shared, lane).init_barrier();
  }
  __syncthreads();
  if (call.plan.split > 1) ptx::sync_cluster();  // from here on, the other blocks can be sent sums

  if (warp > call.plan.x_warps) {
    const ptx::SharedAddress lookups = shared + call.geometry.lookups_offset;
    const WarpWork part(call, warp);
    const Decoder decoder(call.w, work.expert, work.first_strip + part.strip, ptx::pinned_lane(), lookups);
    SharedLookups::fill<Operand, Decoder::family>(call.w, lookups, threadIdx.x - (1 + call.plan.x_warps) * warp_lanes,
                                                  call.geometry.multiply_warps * warp_lanes);
    if (call.plan.admits_next_early) admit_next_kernel();
    float totals[strip_tiles][XTiles][4] = {};
    if (part.strip < work.strips) {
      Multiplier<Decoder, XTiles>(call, decoder, ptx::pinned_lane()).run(work, part, ring_of(call, shared), totals);
    }
    // Worked out again, because the loop has no registers to spare for keeping it.
    reducer().push(WarpWork(call, threadIdx.x / warp_lanes), totals);
  } else {
    if (warp == 0) {
      const StampCheck stamp(call.w, true);
      copy_weights(call, work, shared, lane);
      stamp.require();
    } else if (ptx::has_hopper_features && call.plan.bulk_x) {
      if (warp == 1 && ptx::elect_one()) copy_activations_in_bulk(call, work, ring_of(call, shared));
      __syncwarp();
    } else if (!call.plan.gather_x) {
      copy_activations(call, work, ring_of(call, shared), (warp - 1) * warp_lanes + lane);
    } else if (std::is_same_v<Operand, BF16> && call.x.dtype == DType::f32) {
      gather_activations<float>(call, work, ring_of(call, shared), warp - 1, lane);
    } else {
      gather_activations<uint16_t>(call, work, ring_of(call, shared), warp - 1, lane);
    }
    // As this kernel's last copies go out, so that the next one's first keep the memory busy while this one ends.
    if (warp <= 1) admit_next_kernel();
  }
  reducer().write_outputs(threadIdx.x, Operand::unit);
  ptx::wait_for_copies();
#endif
}

using DecodeKernel = void (*)(DecodeCall);

// By the operand's type and the tiles of x.
template <template <class, int> class Decoder, int SumSteps>
constexpr std::array<DecodeKernel, 4> kernels_with{
    decode_kernel<Decoder<F16, SumSteps>, 1>, decode_kernel<Decoder<F16, SumSteps>, 2>,
    decode_kernel<Decoder<BF16, SumSteps>, 1>, decode_kernel<Decoder<BF16, SumSteps>, 2>};

constexpr std::array kernels{kernels_with<IntegerDecoder, 1>, kernels_with<IntegerDecoder, 2>,
                             kernels_with<IntegerDecoder, 4>, kernels_with<IntegerDecoder, 8>,
                             kernels_with<OffsetDecoder, 1>,  kernels_with<OffsetDecoder, 2>,
                             kernels_with<OffsetDecoder, 4>,  kernels_with<OffsetDecoder, 8>,
                             kernels_with<TableDecoder, 1>,   kernels_with<TableDecoder, 2>};

DecodeKernel choose_kernel(const DecodeCall& call) {
  const Family family = call.w.layout.family;
  const int first = family == Family::zero_point ? 0 : family == Family::offset ? 4 : 8;
  return kernels[first + std::countr_zero<unsigned>(sum_steps(call.w.layout))]
                [(call.x.dtype == DType::f16 ? 0 : 2) + (call.geometry.x_rows > operand_rows ? 1 : 0)];
}

}  // namespace

void load_decode_kernels(int max_shared_bytes) {
  for (const auto& row : kernels) {
    for (const DecodeKernel kernel : row) allow_shared_bytes(kernel, max_shared_bytes);
  }
}

void launch_decode(const View& x, const Weights& w, const Epilogue& epilogue, const Batches& batches, const Plan& plan,
                   bool overlap, cudaStream_t stream) {
  const DecodePlan& decode = plan.decode;
  const DecodeGeometry geometry(w.layout, x.dtype, decode);
  const DecodeCall call{.w = w,
                        .plan = decode,
                        .geometry = geometry,
                        .bulk_copies = has_clusters(plan.kernel),
                        .x = x,
                        .epilogue = epilogue,
                        .batches = batches,
                        .x_map = decode.bulk_x
                                     ? describe_x(x, geometry.x_pitch, geometry.x_rows, CU_TENSOR_MAP_SWIZZLE_NONE)
                                     : CUtensorMap{}};
  launch(choose_kernel(call),
         {.grid = dim3(call.geometry.bands * decode.split, batches.count(x.rows, decode.tokens)),
          .cluster = dim3(decode.split),
          .threads = call.geometry.warps * warp_lanes,
          .shared_bytes = decode.shared_bytes,
          .overlap = overlap,
          .stream = stream},
         call);
}

}  // namespace nybble::impl::cuda
