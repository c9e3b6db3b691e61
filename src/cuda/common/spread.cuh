// How a kernel with no more CTAs than SMs gets one on each.
//
// A CTA takes half of an SM's shared memory, so that one of the next kernel can start beside it. But under PDL the GPU
// fills free halves in the order in which they come free. Left to itself, it puts two of the CTAs on about a third of
// the SMs, and none on as many.
//
// An SM takes a warp's registers back as soon as the warp exits. So a CTA of a plan that `spreads` starts with over
// half of the registers, which keeps its own kernel's other CTAs out. When its producers exit, the next kernel's fits:
//
//                       registers of one SM
//   placed              consumers  consumers  producers  ballast
//   x has come          consumers  consumers  producers
//   last copy issued    consumers  consumers  ───────── the next kernel's CTA ─────────
//
// Ballast is warps that do nothing, for kernels that would otherwise take too few registers.
#pragma once

#include "cuda/ptx/pdl.cuh"

namespace nybble::impl::cuda {

// All that ballast does. Once the previous kernel has ended, every CTA of this one has found its SM.
__device__ inline void hold_sm() { ptx::pdl_wait(); }

}  // namespace nybble::impl::cuda
