// The PTX instructions that the kernels need, one to a function. Most need sm_80.
#pragma once

#include <cstdint>

namespace nybble::impl::cuda::ptx {

// Bulk copies, clusters and overlap of launches need sm_90. For older GPUs, functions marked sm_90 compile to nothing:
// no plan for them has bulk copies or a cluster, and their launches wait for each other anyway.
#if __CUDA_ARCH__ >= 900
inline constexpr bool has_hopper_features = true;
#define NYBBLE_HOPPER_ASM(...) asm volatile(__VA_ARGS__)
#else
inline constexpr bool has_hopper_features = false;
#define NYBBLE_HOPPER_ASM(...)
#endif

// The newer name for the block's own shared memory spares sm_120 a call into the driver for every bulk copy.
#if __CUDA_ARCH__ >= 1000
#define NYBBLE_OWN_SHARED "shared::cta"
#else
#define NYBBLE_OWN_SHARED "shared::cluster"
#endif

// Shared memory is addressed in 32 bits, which halves the registers and arithmetic that pointers cost.
using SharedAddress = uint32_t;

__device__ inline SharedAddress shared_address(const void* pointer) {
  return static_cast<SharedAddress>(__cvta_generic_to_shared(pointer));
}

// A value that is the same in all lanes, in a form that the compiler keeps in a register. Left to itself it derives
// such values anew inside loops, from special registers that are slow to read.
template <class Value>
__device__ Value pinned(Value value) {
  return __shfl_sync(~0U, value, 0);
}

__device__ inline int pinned_lane() { return __shfl_xor_sync(~0U, threadIdx.x % 32, 0); }

// Within one unit in the last place, and exact for a power of two. A true division would be a call.
__device__ inline float reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

__device__ inline float power_of_two(float exponent) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(exponent));
  return exponent;
}

__device__ inline uint32_t load_word(SharedAddress from) {
  uint32_t word;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(from) : "memory");
  return word;
}

__device__ inline void load_words(uint32_t (&words)[4], SharedAddress from) {
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(from)
               : "memory");
}

__device__ inline void store_word(SharedAddress to, uint32_t word) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(to), "r"(word) : "memory");
}

__device__ inline void store_two_words(SharedAddress to, uint32_t first, uint32_t second) {
  asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(to), "r"(first), "r"(second) : "memory");
}

__device__ inline void store_floats(SharedAddress to, const float (&values)[4]) {
  asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};"
               :
               : "r"(to), "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3])
               : "memory");
}

// These are predicated, where the compiler would branch and so cut an unrolled loop into pieces.
__device__ inline uint32_t load_word_or(bool load, SharedAddress from, uint32_t otherwise) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.shared.b32 %0, [%1]; }"
               : "+r"(otherwise)
               : "r"(from), "r"(static_cast<int>(load))
               : "memory");
  return otherwise;
}

__device__ inline uint32_t load_half_word_or(bool load, SharedAddress from, uint32_t otherwise) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.shared.u16 %0, [%1]; }"
               : "+r"(otherwise)
               : "r"(from), "r"(static_cast<int>(load))
               : "memory");
  return otherwise;
}

__device__ inline uint32_t load_byte_or(bool load, SharedAddress from, uint32_t otherwise) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.shared.u8 %0, [%1]; }"
               : "+r"(otherwise)
               : "r"(from), "r"(static_cast<int>(load))
               : "memory");
  return otherwise;
}

// The word of one of the four lanes that share rows.
__device__ inline uint32_t from_quad_or(bool shuffle, uint32_t word, int lane, uint32_t otherwise) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p shfl.sync.idx.b32 %0, %1, %2, 0x1c1f, 0xffffffff; }"
               : "+r"(otherwise)
               : "r"(word), "r"(lane), "r"(static_cast<int>(shuffle)));
  return otherwise;
}

// Two f32, f16 or bf16 numbers, as floats.
__device__ inline void load_floats(float (&values)[2], SharedAddress from, bool f32, bool f16) {
  asm volatile(
      "{ .reg .pred f32, f16; .reg .b32 w; .reg .b16 h0, h1;"
      "  setp.ne.b32 f32, %3, 0; setp.ne.b32 f16, %4, 0;"
      "  ld.shared.b32 w, [%2]; mov.b32 {h0, h1}, w; shl.b32 %0, w, 16; and.b32 %1, w, 0xffff0000;"
      "  @f16 cvt.f32.f16 %0, h0; @f16 cvt.f32.f16 %1, h1; @f32 ld.shared.v2.b32 {%0, %1}, [%2]; }"
      : "=f"(values[0]), "=f"(values[1])
      : "r"(from), "r"(static_cast<int>(f32)), "r"(static_cast<int>(f16))
      : "memory");
}

// Four f32, f16 or bf16 numbers, as floats.
__device__ inline void load_floats(float (&values)[4], SharedAddress from, bool f32, bool f16) {
  asm volatile(
      "{ .reg .pred f32, f16; .reg .b32 w0, w1; .reg .b16 h0, h1, h2, h3;"
      "  setp.ne.b32 f32, %5, 0; setp.ne.b32 f16, %6, 0;"
      "  ld.shared.v2.b32 {w0, w1}, [%4]; mov.b32 {h0, h1}, w0; mov.b32 {h2, h3}, w1;"
      "  shl.b32 %0, w0, 16; and.b32 %1, w0, 0xffff0000; shl.b32 %2, w1, 16; and.b32 %3, w1, 0xffff0000;"
      "  @f16 cvt.f32.f16 %0, h0; @f16 cvt.f32.f16 %1, h1; @f16 cvt.f32.f16 %2, h2; @f16 cvt.f32.f16 %3, h3;"
      "  @f32 ld.shared.v4.b32 {%0, %1, %2, %3}, [%4]; }"
      : "=f"(values[0]), "=f"(values[1]), "=f"(values[2]), "=f"(values[3])
      : "r"(from), "r"(static_cast<int>(f32)), "r"(static_cast<int>(f16))
      : "memory");
}

// Four 8 x 8 matrices of 16-bit elements; lane 8i + j names row j of matrix i.
__device__ inline void load_matrices(uint32_t (&matrices)[4], SharedAddress row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
               : "r"(row)
               : "memory");
}

// sums (16 x 8) += a (16 x 16) * b (16 x 8)
__device__ inline void mma_f16(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, "
      "%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

__device__ inline void mma_bf16(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// sm_90: true in one lane. Unlike a test of the lane's number, it tells the compiler so.
__device__ inline bool elect_one() {
  uint32_t elected = 0;
  NYBBLE_HOPPER_ASM("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
}

// __syncthreads for some whole warps of a block.
__device__ inline void sync_threads(int threads) { asm volatile("bar.sync 1, %0;" ::"r"(threads) : "memory"); }

// A barrier in shared memory. A phase ends when all its arrivals, and all the bytes that it expects, have come.
struct Barrier {
  SharedAddress address;

  __device__ void init(int arrivals) const {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }
  __device__ void arrive() const { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address) : "memory"); }

  // Arrives once this thread's earlier calls of copy_async have landed.
  __device__ void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address) : "memory");
  }
  // sm_90
  __device__ void arrive_expecting(int bytes) const {
    NYBBLE_HOPPER_ASM("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }

  // Whether the latest phase with this parity has ended.
  __device__ bool has_ended(int parity) const {
    uint32_t ended;
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(ended)
                 : "r"(address), "r"(parity)
                 : "memory");
    return ended != 0;
  }
  // The same, but on sm_90 the hardware waits a while for it.
  __device__ bool ends_soon(int parity) const {
    if constexpr (!has_hopper_features) return has_ended(parity);
    uint32_t ended = 0;
    NYBBLE_HOPPER_ASM("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                      : "=r"(ended)
                      : "r"(address), "r"(parity)
                      : "memory");
    return ended != 0;
  }
  __device__ void wait(int parity) const {
    while (!ends_soon(parity)) {
      if constexpr (!has_hopper_features) __nanosleep(20);
    }
  }
  // sm_90: the same, where other blocks of the cluster have written what is waited for.
  __device__ void wait_for_cluster(int parity) const {
    NYBBLE_HOPPER_ASM(
        "{ .reg .pred p; again: mbarrier.try_wait.parity.acquire.cluster.shared.b64 p, [%0], %1; @!p bra again; }"
        :
        : "r"(address), "r"(parity)
        : "memory");
  }
};

// Copies 16 bytes to shared memory. It takes no cache policy, because ptxas 13.0 can turn that form into an illegal
// instruction for sm_90 when part of the address is uniform.
__device__ inline void copy_async(SharedAddress to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

// The same, or with `zeros` writes zeros and reads nothing.
__device__ inline void copy_async_or_zeros(SharedAddress to, const void* from, bool zeros) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; }"
               :
               : "r"(to), "l"(from), "r"(static_cast<int>(zeros))
               : "memory");
}

// A thread must not end before its calls of copy_async have landed.
__device__ inline void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// sm_90: one thread copies any multiple of 16 bytes, which count towards the barrier's expected bytes. They are marked
// as read once, so that they do not push activations out of L2.
__device__ inline void copy_bulk(SharedAddress to, const void* from, int bytes, Barrier done) {
  NYBBLE_HOPPER_ASM(
      "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
      "  cp.async.bulk." NYBBLE_OWN_SHARED
      ".global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], "
      "policy; }"
      :
      : "r"(to), "l"(from), "r"(bytes), "r"(done.address)
      : "memory");
}

// sm_90: the same, but only as far as L2.
__device__ inline void prefetch_bulk(const void* from, int bytes) {
  NYBBLE_HOPPER_ASM(
      "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
      "  cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, policy; }"
      :
      : "l"(from), "r"(bytes)
      : "memory");
}

// sm_90: one thread copies a box of a matrix, from the given column and row, in the same way.
__device__ inline void copy_tensor(SharedAddress to, const void* tensor_map, int column, int row, Barrier done) {
  NYBBLE_HOPPER_ASM("cp.async.bulk.tensor.2d." NYBBLE_OWN_SHARED
                    ".global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
                    :
                    : "r"(to), "l"(tensor_map), "r"(column), "r"(row), "r"(done.address)
                    : "memory");
}

// sm_90
__device__ inline void prefetch_tensor_map(const void* tensor_map) {
  NYBBLE_HOPPER_ASM("prefetch.tensormap [%0];" ::"l"(tensor_map));
}

// sm_90: makes this thread's stores to shared memory visible to wgmma.
__device__ inline void publish_stores() { NYBBLE_HOPPER_ASM("fence.proxy.async.shared::cta;" ::: "memory"); }

// sm_90: the next kernel on the stream may start once every block has said so, or ended.
__device__ inline void let_next_kernel_start() { NYBBLE_HOPPER_ASM("griddepcontrol.launch_dependents;"); }

// sm_90: returns when the previous kernel has ended and its writes are visible; at once if launches do not overlap.
__device__ inline void wait_for_previous_kernel() { NYBBLE_HOPPER_ASM("griddepcontrol.wait;" ::: "memory"); }

// sm_90: makes initialized barriers visible to the copy engine and the cluster.
__device__ inline void publish_barriers() { NYBBLE_HOPPER_ASM("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// sm_90: a barrier over all the cluster's threads, which orders only what publish_barriers has published.
__device__ inline void sync_cluster() {
  NYBBLE_HOPPER_ASM("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// sm_90: stores to the same address in another block of the cluster, and counts the bytes at that block's barrier.
__device__ inline void send(int rank, SharedAddress to, const float (&values)[4], Barrier done) {
  NYBBLE_HOPPER_ASM(
      "{ .reg .b32 to, done; mapa.shared::cluster.u32 to, %1, %0; mapa.shared::cluster.u32 done, %2, %0;"
      "  st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [to], {%3, %4, %5, %6}, [done]; }"
      :
      : "r"(rank), "r"(to), "r"(done.address), "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3])
      : "memory");
}

#undef NYBBLE_HOPPER_ASM
#undef NYBBLE_OWN_SHARED

}  // namespace nybble::impl::cuda::ptx
