// Adds up the blocks of a cluster that shared a patch's K, in the order of their ranks.
//
// Each block finishes some of the slab's pieces. A thread sends its other pieces to the same thread of their owners, so
// nothing is rearranged, and no block has to stay alive to be read from:
//
//   [rank of the sender][piece of the owner][tile][thread]   a lane's four floats
#pragma once

#include "cuda/gemm/cta.cuh"
#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/mbarrier.cuh"

namespace nybble::impl::cuda {

template <class Form>
class GemmReducer {
 public:
  __device__ GemmReducer(const GemmCall& call, const Patch<Form>& patch, ptx::SharedAddress shared)
      : call_(call),
        shared_(shared),
        received_{shared + call.geometry.barriers_offset},
        panels_(patch.panels),
        pieces_(ceil_div(patch.tokens, piece_tokens)),
        owned_(min(max(pieces_ - first_owned(), 0), call.geometry.owned_pieces)) {}

  // The tokens that this block finishes, counted from the slab's first. There may be fewer.
  __device__ int first_token() const { return first_owned() * piece_tokens; }
  __device__ int tokens() const { return owned_ * piece_tokens; }

  // For one thread.
  __device__ void init_barrier() const {
    received_.init(1);
    received_.arrive_expecting((call_.plan.split - 1) * owned_ * Form::tiles * panels_ * warpgroup_threads * 16);
  }

  // Once the whole cluster has done with its rings. Leaves the finished pieces first in `sums`.
  __device__ void exchange(int thread, typename Form::Sums& sums) const {
    const int rank = blockIdx.y;
    const int tile_bytes = call_.plan.warpgroups * warpgroup_threads * 16;
    const int sender_bytes = call_.geometry.owned_pieces * Form::tiles * tile_bytes;
    ptx::SharedAddress from = shared_ + thread * 16;

    int owner = 0;
    int place = 0;
#pragma unroll
    for (int piece = 0; piece < Form::pieces; ++piece) {
#pragma unroll
      for (int t = 0; t < Form::tiles; ++t) {
        const ptx::SharedAddress to = from + rank * sender_bytes + (place * Form::tiles + t) * tile_bytes;
        if (owner == rank) {
          ptx::store_floats(to, sums[t][piece]);
        } else if (piece < pieces_) {
          ptx::send(owner, to, sums[t][piece], received_);
        }
      }
      if (++place == call_.geometry.owned_pieces) {
        place = 0;
        ++owner;
      }
    }

    memset(sums, 0, sizeof sums);
    received_.wait_for_cluster(0);
#pragma unroll 1
    for (int sender = 0; sender < call_.plan.split; ++sender, from += sender_bytes) {
#pragma unroll
      for (int piece = 0; piece < Form::pieces / 2; ++piece) {
#pragma unroll
        for (int t = 0; t < Form::tiles; ++t) {
          uint32_t words[4] = {};
          if (piece < owned_) ptx::load_words(words, from + (piece * Form::tiles + t) * tile_bytes);
#pragma unroll
          for (int i = 0; i < 4; ++i) sums[t][piece][i] += __uint_as_float(words[i]);
        }
      }
    }
  }

 private:
  static constexpr int piece_tokens = Form::slab_tokens / Form::pieces;

  __device__ int first_owned() const { return blockIdx.y * call_.geometry.owned_pieces; }

  const GemmCall& call_;
  ptx::SharedAddress shared_;
  ptx::Barrier received_;
  int panels_;
  int pieces_;
  int owned_;
};

}  // namespace nybble::impl::cuda
