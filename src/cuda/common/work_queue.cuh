// How the CTAs of a sorted product share its work, which only the device knows.
//
// They are persistent, and each takes one work item after another from a counter. The warp that copies weights takes
// it, and leaves a note of it in the item's first stage. So the pipeline runs on from one item into the next, and the
// other warps need no barrier but those of the pipeline.
#pragma once

#include "cuda/common/batches.hpp"
#include "cuda/common/pipeline.cuh"
#include "cuda/ptx/pdl.cuh"

namespace nybble::impl::cuda {

// A batch times an N block.
struct WorkItem {
  __device__ static WorkItem of(const Batch& batch, int n_block, int turn = 0) {
    return {batch.expert, batch.first_token, n_block, static_cast<uint16_t>(batch.tokens), static_cast<uint16_t>(turn)};
  }

  __device__ static WorkItem load(ptx::SharedAddress note) {
    uint32_t words[4];
    ptx::load_words(words, note);
    WorkItem item;
    memcpy(&item, words, sizeof item);
    return item;
  }
  __device__ void store(ptx::SharedAddress note) const {
    float words[4];
    memcpy(words, this, sizeof words);
    ptx::store_floats(note, words);
  }

  int expert;
  int first_token;
  int n_block;
  uint16_t tokens;  // 0 after the last item
  uint16_t turn;    // counts the CTA's items
};
static_assert(sizeof(WorkItem) == note_bytes);

// A main loop has no registers to spare for what its epilogue needs, so each warp keeps its item in shared memory.
class WarpNote {
 public:
  __device__ WarpNote(ptx::SharedAddress barriers, unsigned warp)
      : note_(barriers + notes_offset + warp * note_bytes) {}

  // The first is for one lane, and the second for all.
  __device__ void keep(const WorkItem& item) const { item.store(note_); }
  __device__ void replace(const WorkItem& item, unsigned lane) const {
    __syncwarp();
    if (lane == 0) keep(item);
    __syncwarp();
  }
  __device__ WorkItem recall() const { return WorkItem::load(note_); }

 private:
  ptx::SharedAddress note_;
};

// For the threads that arrive at the weights' full barriers. One of them is the leader, and sync() joins them.
class WorkQueue {
 public:
  template <class Sync>
  __device__ WorkItem take(const Batches& batches, unsigned n_blocks, const Pipeline& pipeline, bool is_leader,
                           const Sync& sync) {
    if (turn_ == 0 && batches.are_new) ptx::pdl_wait();
    const WorkItem next = is_leader ? find_next(batches, n_blocks) : WorkItem{};
    ++turn_;
    pipeline.wait_until_empty();
    if (is_leader) next.store(pipeline.note());
    sync();
    const WorkItem item = WorkItem::load(pipeline.note());
    if (item.tokens == 0) pipeline.weights_full().arrive();
    return item;
  }

 private:
  // A batch's N blocks follow each other, and so do an expert's batches. What they share then comes from L2.
  __device__ WorkItem find_next(const Batches& batches, unsigned n_blocks) const {
    const unsigned index = turn_ == 0 ? blockIdx.x : gridDim.x + atomicAdd(batches.items_taken, 1);
    const unsigned batch = index / n_blocks;
    return WorkItem::of(batch < batches.capacity ? load_batch(batches, batch) : Batch{}, index % n_blocks, turn_);
  }

  int turn_ = 0;
};

// For the other warps. A producer must first wait until the stage is empty.
__device__ inline WorkItem receive_item(const Pipeline& pipeline) {
  pipeline.weights_full().wait(pipeline.parity());
  return WorkItem::load(pipeline.note());
}

}  // namespace nybble::impl::cuda
