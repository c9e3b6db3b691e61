// Programmatic dependent launch, with which a kernel starts before the previous one has ended.
#pragma once

#include "cuda/ptx/sm90.cuh"

namespace nybble::impl::cuda::ptx {

// sm_90: the next kernel on the stream may start once every CTA has said so, or ended.
__device__ inline void pdl_trigger() { NYBBLE_SM90_ASM("griddepcontrol.launch_dependents;"); }

// sm_90: returns when the previous kernel has ended and its writes are visible; at once without PDL.
__device__ inline void pdl_wait() { NYBBLE_SM90_ASM("griddepcontrol.wait;" ::: "memory"); }

}  // namespace nybble::impl::cuda::ptx
