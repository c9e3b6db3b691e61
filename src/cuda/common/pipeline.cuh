// The pipeline in shared memory, and the copying of weights into it, as both tensor-core kernels use them.
#pragma once

#include "cuda/layout/layout.hpp"
#include "cuda/layout/limits.hpp"
#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/mbarrier.cuh"
#include "cuda/ptx/tma.cuh"

namespace nybble::impl::cuda {

// A warp's place in a circular buffer of stages. A producer waits on a stage's empty barrier, and fills it. A consumer
// waits on its two full barriers, and empties it. Weights and x have one each, because with PDL the weights may come
// long before x. Each barrier goes through one phase per lap.
class Pipeline {
 public:
  // The first of the barriers is not the pipeline's, but for the sums at the end of the kernel.
  __device__ Pipeline(ptx::SharedAddress barriers, ptx::SharedAddress first_stage, int stages, int stage_bytes,
                      int stage)
      : first_barriers_(barriers + note_bytes),
        last_barriers_(first_barriers_ + (stages - 1) * stage_barriers_size),
        stage_bytes_(stage_bytes),
        wrap_bytes_((stages - 1) * stage_bytes),
        barriers_(first_barriers_ + stage * stage_barriers_size),
        stage_(first_stage + stage * stage_bytes) {}

  __device__ ptx::Barrier weights_full() const { return {barriers_}; }
  __device__ ptx::Barrier x_full() const { return {barriers_ + barrier_size}; }
  __device__ ptx::Barrier empty() const { return {barriers_ + 2 * barrier_size}; }
  __device__ ptx::SharedAddress note() const { return barriers_ + 4 * barrier_size; }
  __device__ ptx::SharedAddress stage() const { return stage_; }
  __device__ int parity() const { return parity_; }

  // A new barrier counts the phase before its first as ended, so the first lap does not wait.
  __device__ void wait_until_empty() const { empty().wait(parity_ ^ 1); }

  // A consumer arrives at the empty barrier once its last loads are issued. They may then queue behind a gather for
  // longer than a copy takes, so a stage that TMA refills needs this too.
  __device__ void fence_before_tma() const {
    if (has_lapped_) ptx::fence_async_proxy();
  }

  __device__ void wait_until_full() const {
    // Asking both at once hides the latency of one.
    if (weights_full().ends_soon(parity_) & x_full().ends_soon(parity_)) return;
    weights_full().wait(parity_);
    x_full().wait(parity_);
  }

  // Returns by how many bytes the stage has moved.
  __device__ int advance() {
    const bool wraps = barriers_ == last_barriers_;
    const int moved = wraps ? -wrap_bytes_ : stage_bytes_;
    barriers_ = wraps ? first_barriers_ : barriers_ + stage_barriers_size;
    stage_ += moved;
    parity_ ^= wraps;
    has_lapped_ |= wraps;
    return moved;
  }

  __device__ Pipeline previous() const {
    const bool wraps = barriers_ == first_barriers_;
    Pipeline before = *this;
    before.barriers_ = wraps ? last_barriers_ : barriers_ - stage_barriers_size;
    before.stage_ -= wraps ? -wrap_bytes_ : stage_bytes_;
    before.parity_ ^= wraps;
    return before;
  }

  // Works out stage() anew, so that a loop which keeps addresses of its own need not keep that too.
  __device__ void find_stage(ptx::SharedAddress first_stage) {
    stage_ = first_stage + (barriers_ - first_barriers_) / stage_barriers_size * stage_bytes_;
  }

 private:
  static constexpr int barrier_size = 8;
  static constexpr int stage_barriers_size = 4 * barrier_size + note_bytes;
  static_assert(note_bytes + max_stages * stage_barriers_size <= notes_offset);

  ptx::SharedAddress first_barriers_;
  ptx::SharedAddress last_barriers_;
  int stage_bytes_;
  int wrap_bytes_;

  ptx::SharedAddress barriers_;
  ptx::SharedAddress stage_;
  int parity_ = 0;
  bool has_lapped_ = false;
};

// Starts to copy a multiple of 16 bytes without TMA.
__device__ inline void copy_by_threads(ptx::SharedAddress to, const std::byte* from, int bytes, int thread,
                                       int threads) {
  const int pitch = threads * copy_bytes;
  constexpr int unroll = 5;  // enough for a chunk with its scales
#pragma unroll 1
  for (int at = thread * copy_bytes; at < bytes; at += unroll * pitch) {
#pragma unroll
    for (int i = 0; i < unroll; ++i) {
      if (at + i * pitch < bytes) ptx::cp_async(to + at + i * pitch, from + at + i * pitch);
    }
  }
}

// A position along K in some adjacent strips.
class Strips {
 public:
  __device__ Strips(const Weights& w, int expert, int64_t strip_bytes, int first, int count, int chunk)
      : from_(w.blob_of(expert) + static_cast<unsigned>(first) * strip_bytes + int64_t{chunk} * w.layout.chunk_bytes),
        strip_bytes_(strip_bytes),
        count_(count) {}

  // Starts to copy the next `bytes` of each into a stage, from `offset` on and `pitch` apart. One thread calls it with
  // Tma, and whole warps without.
  template <bool Tma>
  __device__ void copy_next(int bytes, const Pipeline& pipeline, int offset, int pitch, int thread = 0,
                            int threads = 1) {
    const std::byte* from = from_;
    ptx::SharedAddress to = pipeline.stage() + offset;
    if constexpr (Tma) {
      pipeline.weights_full().arrive_expecting(count_ * bytes);
      int left = count_;
#pragma unroll 1
      do {
        ptx::tma_load_once(to, from, bytes, pipeline.weights_full());
        to += pitch;
        from += strip_bytes_;
      } while (--left > 0);
    } else {
      // A warp takes whole strips if there are enough, since short copies leave most of several warps idle.
      const bool by_warp = count_ * warp_lanes >= threads;
      const int first = by_warp ? thread / warp_lanes : 0;
      const int stride = by_warp ? threads / warp_lanes : 1;
      to += first * pitch;
      from += first * strip_bytes_;
#pragma unroll 1
      for (int left = count_ - first; left > 0; left -= stride, to += stride * pitch, from += stride * strip_bytes_)
        copy_by_threads(to, from, bytes, thread - first * warp_lanes, by_warp ? warp_lanes : threads);
      pipeline.weights_full().arrive_after_cp_async();
    }
    from_ += pitch;
  }

  __device__ void skip(int bytes) { from_ += bytes; }

  // sm_90, for one thread: asks L2 for the next `bytes` of each.
  __device__ void prefetch_next(int bytes) const {
#pragma unroll 1
    for (int i = 0; i < count_; ++i) ptx::tma_prefetch(from_ + i * strip_bytes_, bytes);
  }

 private:
  const std::byte* from_;
  int64_t strip_bytes_;
  int count_;
};

}  // namespace nybble::impl::cuda
