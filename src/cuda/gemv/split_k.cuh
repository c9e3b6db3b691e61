// The GEMV's split-K reduction: adds up the warps that shared an N block's K, in a fixed order, and writes y.
//
// Tile t is finished by the cluster's CTA t % split_k. Every warp that worked on the tile is a source, and pushes its
// sums into that CTA's shared memory, so nobody has to stay alive to be read from:
//
//   [source][tile of this CTA][pair of x rows][quad]   four floats: the quad's two rows, by the pair
//
// With a queue, items take two such buffers in turn, since a warp may push its next sums while others read these.
#pragma once

#include "cuda/common/epilogue.cuh"
#include "cuda/gemv/cta.cuh"
#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/mbarrier.cuh"

namespace nybble::impl::cuda {

template <int XTiles, bool MaySplit = true>
class GemvReducer {
 public:
  __device__ GemvReducer(const GemvCall& call, const CtaWork& work, ptx::SharedAddress shared, int lane)
      : call_(call),
        work_(work),
        received_{shared},
        lane_(lane),
        pairs_((work.x_rows + 1) >> 1),
        own_tiles_((work.strips * strip_tiles - work.rank + split_k() - 1) >> split_k_bits()),
        sums_(shared + barrier_bytes + work.turn % 2 * call.geometry.sums_bytes) {}

  // For one thread. Sums from the CTA itself are counted by the thread, and sums from a cluster by the byte.
  __device__ void init_barrier() const {
    const GemvPlan& plan = call_.plan;
    received_.init(split_k() == 1 ? call_.geometry.consumer_warps * warp_lanes : 1);
    if (split_k() > 1) received_.arrive_expecting(split_k() * plan.k_warps * own_tiles_ * pairs_ * pair_bytes);
    ptx::publish_barriers();
  }

  __device__ void push(const WarpWork& part, const float (&totals)[strip_tiles][XTiles][4]) const {
    const GemvGeometry& geometry = call_.geometry;
    const ptx::SharedAddress source = sums_ + (lane_ & 3) * pair_bytes + (lane_ >> 2) * 16 +
                                      (work_.rank * call_.plan.k_warps + part.k_warp) * geometry.source_bytes;
    const auto for_each_quad = [&](const auto& put) {
#pragma unroll
      for (int t = 0; t < strip_tiles; ++t) {
        const int tile = part.strip * strip_tiles + t;
        const ptx::SharedAddress to = source + (tile >> split_k_bits()) * geometry.tile_sums_bytes;
#pragma unroll
        for (int i = 0; i < XTiles; ++i) {
          if (part.strip < work_.strips && pair_of(i) < pairs_) {
            put(tile & (split_k() - 1), to + i * x_tile_bytes, totals[t][i]);
          }
        }
      }
    };
    if (split_k() == 1) {
      for_each_quad([](int, ptx::SharedAddress to, const float(&sums)[4]) { ptx::store_floats(to, sums); });
      received_.arrive();
    } else {
      for_each_quad(
          [&](int rank, ptx::SharedAddress to, const float(&sums)[4]) { ptx::send(rank, to, sums, received_); });
    }
  }

  // In place of all else here, where the sums are added up in scratch.
  __device__ void store_slice(const WarpWork& part, const float (&totals)[strip_tiles][XTiles][4], float unit) const {
    const SliceSums& slices = call_.slices;
    const int first_pair = work_.first_token * x_rows_per_token(call_.x.dtype) / 2;
#pragma unroll
    for (int t = 0; t < strip_tiles; ++t) {
      const int output_pair = ((work_.first_strip + part.strip) * strip_tiles + t) * quads + lane_ / 4;
      if (output_pair >= slices.output_pairs) break;
      if (work_.rank == 0 && first_pair + pair_of(0) == 0) slices.units[output_pair] = {unit, unit};
#pragma unroll
      for (int i = 0; i < XTiles; ++i) {
        const float(&sums)[4] = totals[t][i];
        if (pair_of(i) < pairs_)
          *slices.quad(work_.rank, first_pair + pair_of(i), output_pair) = {sums[0], sums[1], sums[2], sums[3]};
      }
    }
  }

  // Each of the threads finishes four sums at a time.
  __device__ void write_outputs(int thread, int threads, float unit) const {
    const GemvGeometry& geometry = call_.geometry;
    const bool f32_x = call_.x.dtype == DType::f32;
#pragma unroll 1
    for (unsigned place = thread; place < own_tiles_ * quads << geometry.pair_bits; place += threads) {
      const int quad = place % quads;
      const int pair = place / quads & ((1 << geometry.pair_bits) - 1);
      const int own_tile = place / quads >> geometry.pair_bits;
      const int output =
          work_.first_strip * strip_rows + ((own_tile << split_k_bits()) + work_.rank) * tile_rows + quad * 2;
      // A pair of x rows is two tokens, or the two parts of one f32 token.
      const ResultQuad results(call_.epilogue, work_.expert, work_.first_token + (f32_x ? pair : 2 * pair), output,
                               !f32_x && 2 * pair + 1 < work_.tokens, output + 1 < call_.w.layout.rows);
      ptx::SharedAddress from = sums_ + own_tile * geometry.tile_sums_bytes + pair * pair_bytes + quad * 16;
      int sources = split_k() * call_.plan.k_warps;
      const bool exists = pair < pairs_ && output < call_.w.layout.rows;
      if (!exists) sources = 0;
      if (split_k() == 1) {
        wait_for_all_sums();
      } else {
        received_.wait_for_cluster(0);
      }

      float sums[4] = {};
#pragma unroll 1
      for (; sources > 0; sources -= 4) {
        uint32_t words[4][4] = {};
#pragma unroll
        for (int j = 0; j < 4; ++j, from += geometry.source_bytes) {
          if (j < sources) ptx::load_words(words[j], from);
        }
#pragma unroll
        for (int i = 0; i < 16; ++i) sums[i % 4] += __uint_as_float(words[i / 4][i % 4]);
      }
      if (f32_x) {
        sums[0] += sums[1];
        sums[2] += sums[3];
      }
      if (exists) results.finish(sums, {unit, unit});
    }
  }

  // A thread that goes on to another item must wait even if it had nothing to finish, or it could arrive twice in a
  // phase.
  __device__ void wait_for_all_sums() const { received_.wait(work_.turn % 2); }

 private:
  static constexpr int quads = tile_rows / 2;
  static constexpr int pair_bytes = GemvGeometry::pair_sums_bytes;
  static constexpr int x_tile_bytes = operand_rows / 2 * pair_bytes;

  __device__ int split_k() const { return MaySplit ? call_.plan.split_k : 1; }
  __device__ int split_k_bits() const { return MaySplit ? call_.geometry.split_k_bits : 0; }
  __device__ int pair_of(int x_tile) const { return x_tile * operand_rows / 2 + (lane_ & 3); }

  const GemvCall& call_;
  const CtaWork work_;
  ptx::Barrier received_;
  int lane_;
  int pairs_;
  int own_tiles_;
  ptx::SharedAddress sums_;
};

}  // namespace nybble::impl::cuda
