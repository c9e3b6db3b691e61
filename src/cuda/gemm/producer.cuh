// The producer warpgroup of the GEMM. It runs ahead of the consumers by the length of the pipeline, also from one
// CTA tile into the next.
//
// With TMA, one warp copies the weights, and x is left to the others. Without it all four share both, as a lone warp
// issues only some 6 bytes a clock beside warps that multiply.
#pragma once

#include "cuda/common/gather.cuh"
#include "cuda/dequant/lookup.cuh"
#include "cuda/gemm/cta.cuh"
#include "cuda/gemm/sorted_rows.cuh"
#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/pdl.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/ptx/warp.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace nybble::impl::cuda {

template <class Form>
class GemmProducer {
 public:
  __device__ GemmProducer(const GemmCall& call, ptx::SharedAddress shared) : call_(call), shared_(shared) {}

  // The warps share out the stages, since a barrier takes some 85 clocks to make.
  __device__ void init_pipeline(int warp, int warps) const {
#pragma unroll 1
    for (int stage = warp; stage < call_.plan.stages; stage += warps) {
      const Pipeline pipeline = pipeline_of(call_, shared_, stage);
      pipeline.weights_full().init(tma() ? 1 : warpgroup_threads);
      pipeline.x_full().init(!tma()                                  ? warpgroup_threads
                             : gathers_x() || Form::is_sorted(call_) ? x_warps * warp_lanes
                                                                     : 1);
      pipeline.empty().init(call_.plan.warpgroups * warpgroup_threads);
    }
  }

  // For one thread: asks L2 for as much of the first CTA tile's weights as the pipeline holds.
  __device__ void prefetch_weights() const {
    if (!tma() || Form::is_sorted(call_)) return;
    const CtaTile<Form> cta_tile(call_, dense_item<Form>(call_, blockIdx.x));
    strips_of(cta_tile).prefetch_next(min(Form::chunks(call_), call_.plan.stages) * call_.w.layout.chunk_bytes);
  }

  __device__ void run(int warp, int lane) const {
    if (Form::is_sorted(call_) && (warp > 0 || !tma())) {
      copy_sorted(warp, lane);
    } else if (!tma()) {
      for_each_dense_stage([&](const CtaTile<Form>& cta_tile, int chunk, const Pipeline& pipeline) {
        copy_weights(cta_tile, chunk, pipeline, warp, lane);
        if (gathers_x()) {
          gather_x(cta_tile, chunk, pipeline, warp, warpgroup_warps, lane);
        } else {
          copy_x(cta_tile, chunk, pipeline, warp * warp_lanes + lane);
        }
      });
    } else if (warp == 0 || !Form::takes_dense) {
      if (ptx::elect_one()) copy_all_weights_by_tma();
    } else if (gathers_x()) {
      for_each_dense_stage([&](const CtaTile<Form>& cta_tile, int chunk, const Pipeline& pipeline) {
        gather_x(cta_tile, chunk, pipeline, warp - 1, x_warps, lane);
      });
    } else if (warp == 1 && ptx::elect_one()) {
      ptx::prefetch_tensor_map(&call_.x_tensor_map);
      for_each_dense_stage([&](const CtaTile<Form>& cta_tile, int chunk, const Pipeline& pipeline) {
        copy_x_by_tma(cta_tile, chunk, pipeline);
      });
    }
    __syncwarp();
    ptx::cp_async_wait_all();
  }

 private:
  static constexpr int sector_bytes = 32;
  static constexpr int x_warps = warpgroup_warps - 1;
  static constexpr int rows_per_token = Form::block_m / Form::block_tokens;  // of a prepared x

  // Otherwise all that consumers load from a stage goes into a wgmma, whose end they wait for.
  static constexpr bool fences = !Form::wgmma || Form::f32_x;

  __device__ bool tma() const { return Form::wgmma || (ptx::has_tma && call_.uses_tma); }

  __device__ bool gathers_x() const { return !Form::fp8 && call_.plan.gather_x; }

  __device__ Strips strips_of(const CtaTile<Form>& cta_tile) const {
    return {call_.w,         cta_tile.expert,         call_.geometry.strip_bytes, cta_tile.first_strip,
            cta_tile.strips, Form::first_chunk(call_)};
  }

  // Calls visit(from, bytes) for what consumers load one after another before they begin a CTA tile. To spare them the
  // waits, the warp for weights asks L2 for it, and a warp for sorted rows then brings it into L1.
  template <class Visit>
  __device__ void for_each_in_tail(const CtaTile<Form>& cta_tile, const Visit& visit) const {
    const Layout& layout = call_.w.layout;
    const auto visit_rows = [&](int64_t offset, int row_bytes) {
      visit(call_.w.blob_of(cta_tile.expert) + offset + int64_t{cta_tile.first_strip} * strip_rows * row_bytes,
            cta_tile.strips * strip_rows * row_bytes);
    };
    visit_rows(layout.scale_bounds_offset(), sizeof(float));
    if (!has_plain_scales<typename Form::Codec> && layout.has_row_scales)
      visit_rows(layout.row_scales_offset(), size_of(layout.scale_type));
  }

  // These need not wait for the previous kernel: wait_for_blob has, if that could have written them.
  __device__ void copy_all_weights_by_tma() const {
    const int chunk_bytes = call_.w.layout.chunk_bytes;
    Pipeline pipeline = pipeline_of(call_, shared_);
    const auto copy = [&](const WorkItem& item) {
      const CtaTile<Form> cta_tile(call_, item);
      Strips strips = strips_of(cta_tile);
      for_each_in_tail(cta_tile, [](const std::byte* from, int bytes) { ptx::tma_prefetch(from, bytes); });
#pragma unroll 1
      for (int left = Form::chunks(call_); left > 0; --left, pipeline.advance()) {
        pipeline.wait_until_empty();
        if constexpr (fences) pipeline.fence_before_tma();
        strips.copy_next<true>(chunk_bytes, pipeline, call_.geometry.weights_offset, chunk_bytes);
      }
    };
    if (!Form::is_sorted(call_)) return for_each_dense_item<Form>(call_, copy);
#pragma unroll 1
    for (WorkQueue queue;;) {
      const WorkItem item = queue.take(call_.batches, call_.plan.n_blocks, pipeline, true, [] {});
      if (item.tokens == 0) return;
      copy(item);
    }
  }

  // Calls fill(cta_tile, chunk, pipeline) for every stage once it is empty, and after the previous kernel. The
  // consumers touch c and y only when x has come, so that wait covers them too.
  template <class Fill>
  __device__ void for_each_dense_stage(const Fill& fill) const {
    Pipeline pipeline = pipeline_of(call_, shared_);
    for_each_dense_item<Form>(call_, [&](const WorkItem& item) {
      const CtaTile<Form> cta_tile(call_, item);
      // Never true, but it keeps ptxas from moving the divisions that find the CTA tile to after the wait.
      if (cta_tile.tokens == 0) return;
      int chunk = Form::first_chunk(call_);
      ptx::pdl_wait();
      if constexpr (Form::triggers_pdl_early) ptx::pdl_trigger();
#pragma unroll 1
      for (int left = Form::chunks(call_); left > 0; --left, ++chunk, pipeline.advance()) {
        pipeline.wait_until_empty();
        fill(cta_tile, chunk, pipeline);
      }
    });
    ptx::pdl_trigger();
  }

  // x for a sorted product, and without TMA its weights too.
  __device__ void copy_sorted(int warp, int lane) const {
    Pipeline pipeline = pipeline_of(call_, shared_);
    WorkQueue queue;
    ptx::pdl_wait();
    ptx::pdl_trigger();  // the next kernel's CTAs then take the place of those that find the queue empty
#pragma unroll 1
    while (true) {
      if (tma()) pipeline.wait_until_empty();
      const CtaTile<Form> cta_tile(call_,
                                   tma() ? receive_item(pipeline)
                                         : queue.take(call_.batches, call_.plan.n_blocks, pipeline, threadIdx.x == 0,
                                                      [] { ptx::sync_threads<2>(warpgroup_threads); }));
      if (cta_tile.tokens == 0) return;
      if (warp == warpgroup_warps - 1 && tail_goes_through_l1(call_.w)) {
        int sink = call_.geometry.barriers_offset + sink_offset;
        for_each_in_tail(cta_tile, [&](const std::byte* from, int bytes) {
          if (lane * sector_bytes < bytes)
            ptx::cp_async_through_l1(shared_ + sink + lane * 4, from + lane * sector_bytes);
          sink = call_.geometry.used_bytes - sink_bytes;
        });
      }
      const SortedRows<Form> rows(call_, cta_tile, tma() ? warp - 1 : warp, tma() ? x_warps : warpgroup_warps, lane);
#pragma unroll 1
      for (int chunk = 0; chunk < call_.w.layout.chunks; ++chunk, pipeline.advance()) {
        pipeline.wait_until_empty();
        if (!tma()) copy_weights(cta_tile, chunk, pipeline, warp, lane);
        copy_x_scales(cta_tile, pipeline, (tma() ? warp - 1 : warp) * warp_lanes + lane);
        rows.copy(chunk, pipeline);
      }
    }
  }

  // The scales of FP8 x, in whole units of a copy.
  __device__ const float* x_scales_of(const CtaTile<Form>& cta_tile) const {
    return call_.x_scales + (cta_tile.first_token & ~3);
  }
  __device__ static int x_scale_bytes(const CtaTile<Form>& cta_tile) {
    return Form::fp8 ? round_up<unsigned>((cta_tile.first_token & 3) + cta_tile.tokens, 4) * 4 : 0;
  }
  __device__ void copy_x_scales(const CtaTile<Form>& cta_tile, const Pipeline& pipeline, int thread) const {
    if (Form::fp8 && thread * copy_bytes < x_scale_bytes(cta_tile))
      ptx::cp_async(pipeline.stage() + Form::half_bytes + thread * copy_bytes, x_scales_of(cta_tile) + thread * 4);
  }

  // Rows past the M block's tokens keep whatever was there.
  __device__ void copy_x_by_tma(const CtaTile<Form>& cta_tile, int chunk, const Pipeline& pipeline) const {
    constexpr int halves = Form::x_column_bytes;
    const int scale_bytes = x_scale_bytes(cta_tile);
    if constexpr (fences) pipeline.fence_before_tma();
    pipeline.x_full().arrive_expecting(call_.geometry.block_tokens * rows_per_token * halves * GemmGeometry::x_pitch +
                                       scale_bytes);
    if constexpr (Form::fp8)
      ptx::tma_load(pipeline.stage() + Form::half_bytes, x_scales_of(cta_tile), scale_bytes, pipeline.x_full());
#pragma unroll
    for (int half = 0; half < halves; ++half) {
      ptx::tma_load_2d(pipeline.stage() + half * Form::half_bytes, &call_.x_tensor_map,
                       (halves * chunk + half) * (GemmGeometry::x_pitch / tma_element_bytes),
                       cta_tile.first_token * rows_per_token, pipeline.x_full());
    }
  }

  __device__ void copy_weights(const CtaTile<Form>& cta_tile, int chunk, const Pipeline& pipeline, int warp,
                               int lane) const {
    const int chunk_bytes = call_.w.layout.chunk_bytes;
    const int at = lane * copy_bytes;
    const std::byte* from = call_.w.blob_of(cta_tile.expert) + int64_t{chunk} * chunk_bytes + at +
                            static_cast<unsigned>(cta_tile.first_strip + warp) * call_.geometry.strip_bytes;
    ptx::SharedAddress to = pipeline.stage() + call_.geometry.weights_offset + warp * chunk_bytes + at;
#pragma unroll
    for (int first = 0; first < Form::max_warpgroups * Form::warpgroup_strips; first += warpgroup_warps) {
      if (first + warp >= cta_tile.strips) break;
#pragma unroll
      for (int i = 0; i < max_chunk_bytes(Form::Codes::bits); i += warp_lanes * copy_bytes) {
        if (i < chunk_code_bytes(Form::Codes::bits) || at + i < chunk_bytes) ptx::cp_async(to + i, from + i);
      }
      from += warpgroup_warps * call_.geometry.strip_bytes;
      to += warpgroup_warps * chunk_bytes;
    }
    pipeline.weights_full().arrive_after_cp_async();
  }

  // Half a warp copies a row, or in FP8 a quarter. Rows past M and columns past K become zeros.
  __device__ void copy_x(const CtaTile<Form>& cta_tile, int chunk, const Pipeline& pipeline, unsigned thread) const {
    constexpr int unit_columns = copy_bytes / Form::x_column_bytes;
    constexpr int row_units = chunk_columns / unit_columns;
    constexpr int rows_at_once = warpgroup_threads / row_units;
    static_assert(rows_at_once % operand_rows == 0, "the swizzle must repeat");
    const int row = thread / row_units;
    const int column = chunk * chunk_columns + thread % row_units * unit_columns;
    const int rows_left = column < call_.w.layout.columns ? cta_tile.tokens * rows_per_token - row : 0;
    const int64_t pitch = call_.x.row_stride * Form::x_column_bytes;
    const std::byte* from =
        call_.x.data + (cta_tile.first_token * rows_per_token + row) * pitch + int64_t{column} * Form::x_column_bytes;
    const ptx::SharedAddress to = pipeline.stage() + x_offset<Form>(row, thread % row_units);
#pragma unroll
    for (int first = 0; first < Form::block_m; first += rows_at_once, from += rows_at_once * pitch) {
      ptx::cp_async_or_zeros(to + first * GemmGeometry::x_pitch, from, first >= rows_left);
    }
    copy_x_scales(cta_tile, pipeline, thread);
    pipeline.x_full().arrive_after_cp_async();
  }

  // For an x that could not be prepared. Each lane takes four columns. Rows past M keep whatever was there, and their
  // results are dropped.
  __device__ void gather_x(const CtaTile<Form>& cta_tile, int chunk, const Pipeline& pipeline, int warp, int warps,
                           int lane) const {
    constexpr int batch = 2;  // tokens whose loads are all issued before any is waited for
    const int4 inputs = inputs_of(call_.w, chunk * chunk_columns + lane * 4);
#pragma unroll 1
    for (int token = warp * batch; token < cta_tile.tokens; token += warps * batch) {
      FourColumns<std::conditional_t<Form::f32_x, float, uint16_t>> columns[batch];
#pragma unroll
      for (int j = 0; j < batch; ++j) {
        if (token + j < cta_tile.tokens) columns[j].load(call_.x, cta_tile.first_token + token + j, inputs);
      }
#pragma unroll
      for (int j = 0; j < batch; ++j) {
        columns[j].store_as_rows(token + j, [&](int row, uint2 bits) {
          ptx::store_two_words(pipeline.stage() + x_offset<Form>(row, lane / 2) + lane % 2 * 8, bits.x, bits.y);
        });
      }
    }
    if constexpr (Form::wgmma) ptx::fence_async_proxy();
    pipeline.x_full().arrive();
  }

  const GemmCall& call_;
  ptx::SharedAddress shared_;
};

}  // namespace nybble::impl::cuda
