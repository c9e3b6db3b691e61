// The GEMM's split-K reduction: adds up the CTAs of a cluster that shared a tile's K, in the order of their ranks.
//
// Each CTA finishes some of the M block's x tiles. A thread sends its other x tiles to the same thread of their owners,
// so nothing is rearranged, and no CTA has to stay alive to be read from:
//
//   [rank of the sender][x tile of the owner][tile][thread]   a lane's four floats
#pragma once

#include "cuda/gemm/cta.cuh"
#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/mbarrier.cuh"

namespace nybble::impl::cuda {

template <class Form>
class GemmReducer {
 public:
  __device__ GemmReducer(const GemmCall& call, const CtaTile<Form>& cta_tile, ptx::SharedAddress shared)
      : call_(call),
        shared_(shared),
        received_{shared + call.geometry.barriers_offset},
        warpgroup_tiles_(cta_tile.warpgroup_tiles),
        x_tiles_(ceil_div(cta_tile.tokens, x_tile_tokens)),
        owned_(min(max(x_tiles_ - first_owned(), 0), call.geometry.owned_x_tiles)) {}

  // The tokens that this CTA finishes, counted from the M block's first. There may be fewer.
  __device__ int first_token() const { return first_owned() * x_tile_tokens; }
  __device__ int tokens() const { return owned_ * x_tile_tokens; }

  // For one thread.
  __device__ void init_barrier() const {
    received_.init(1);
    received_.arrive_expecting((call_.plan.split_k - 1) * owned_ * Form::tiles * warpgroup_tiles_ * warpgroup_threads *
                               16);
  }

  // Once the whole cluster has done with its pipelines. Leaves the finished x tiles first in `sums`.
  __device__ void exchange(int thread, typename Form::Sums& sums) const {
    const int rank = blockIdx.y;
    const int tile_bytes = call_.plan.warpgroups * warpgroup_threads * 16;
    const int sender_bytes = call_.geometry.owned_x_tiles * Form::tiles * tile_bytes;
    ptx::SharedAddress from = shared_ + thread * 16;

    int owner = 0;
    int place = 0;
#pragma unroll
    for (int x_tile = 0; x_tile < Form::x_tiles; ++x_tile) {
#pragma unroll
      for (int t = 0; t < Form::tiles; ++t) {
        const ptx::SharedAddress to = from + rank * sender_bytes + (place * Form::tiles + t) * tile_bytes;
        if (owner == rank) {
          ptx::store_floats(to, sums[t][x_tile]);
        } else if (x_tile < x_tiles_) {
          ptx::send(owner, to, sums[t][x_tile], received_);
        }
      }
      if (++place == call_.geometry.owned_x_tiles) {
        place = 0;
        ++owner;
      }
    }

    memset(sums, 0, sizeof sums);
    received_.wait_for_cluster(0);
#pragma unroll 1
    for (int sender = 0; sender < call_.plan.split_k; ++sender, from += sender_bytes) {
#pragma unroll
      for (int x_tile = 0; x_tile < Form::x_tiles / 2; ++x_tile) {
#pragma unroll
        for (int t = 0; t < Form::tiles; ++t) {
          uint32_t words[4] = {};
          if (x_tile < owned_) ptx::load_words(words, from + (x_tile * Form::tiles + t) * tile_bytes);
#pragma unroll
          for (int i = 0; i < 4; ++i) sums[t][x_tile][i] += __uint_as_float(words[i]);
        }
      }
    }
  }

 private:
  static constexpr int x_tile_tokens = Form::block_tokens / Form::x_tiles;

  __device__ int first_owned() const { return blockIdx.y * call_.geometry.owned_x_tiles; }

  const GemmCall& call_;
  ptx::SharedAddress shared_;
  ptx::Barrier received_;
  int warpgroup_tiles_;
  int x_tiles_;
  int owned_;
};

}  // namespace nybble::impl::cuda
