// What a kernel does before it trusts a blob that lies in the caller's memory.
#pragma once

#include "cuda/layout/layout.hpp"
#include "cuda/ptx/pdl.cuh"

namespace nybble::impl::cuda {

// A kernel may start while earlier ones still run, and one of them may be writing the blob. All that is safe until they
// end is to prefetch into L2, through which their writes pass too.
template <class Prefetch>
__device__ void wait_for_blob(const Weights& w, const Prefetch& prefetch) {
  if (__builtin_expect(w.unchanged, 1)) return;
  prefetch();
  ptx::pdl_wait();
}

// A kernel has no status to return, so it stops as a device-side assertion does. One warp of the grid looks. It should
// not be one that multiplies: a trap on the way to a main loop makes ptxas spill there.
class StampCheck {
 public:
  // Starts the load, which nothing waits for until `require`.
  __device__ StampCheck(const Weights& w, bool in_this_warp)
      : wanted_(w.wanted_stamp),
        found_(w.stamp != nullptr && in_this_warp && blockIdx.x == 0 ? __ldcg(w.stamp) : w.wanted_stamp) {}

  __device__ void require(bool needs_close_scales = false) const {
    if (!stamp_fits(found_, wanted_, needs_close_scales)) __trap();
  }

 private:
  Stamp wanted_;
  Stamp found_;
};

}  // namespace nybble::impl::cuda
