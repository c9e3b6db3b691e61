#pragma once

namespace nybble::impl::cuda::ptx {

__device__ inline void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

}  // namespace nybble::impl::cuda::ptx
