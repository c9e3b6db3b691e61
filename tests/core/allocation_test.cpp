// A program of its own, because it stands in for the C library's allocator.
#include <gtest/gtest.h>
#include <nybble/matmul.hpp>

#include <atomic>

#include "harness/named_formats.hpp"
#include "harness/random.hpp"

namespace {
std::atomic<int> allocations = 0;
}

extern "C" {
void* __libc_malloc(size_t bytes);
void* __libc_calloc(size_t count, size_t bytes);

void* malloc(size_t size) noexcept {
  ++allocations;
  return __libc_malloc(size);
}
void* calloc(size_t nmemb, size_t size) noexcept {
  ++allocations;
  return __libc_calloc(nmemb, size);
}
}

namespace nybble::harness {
namespace {

TEST(CpuMatmul, AllocatesNothingOnceWarm) {
  const PackedMatrix packed = pack(random_matrix(q4_k.of_shape(512, 2048), 1), Device("cpu"));
  const HostArray x = gaussian(DType::bf16, 40, packed.k(), 1);
  const HostArray y(DType::bf16, x.rows(), packed.n());
  const auto count_for = [&](int64_t m) {
    const int before = allocations;
    matmul({x.view().data, x.dtype(), m, packed.k()}, packed, {y.view().data, y.dtype(), m, packed.n()});
    return allocations - before;
  };
  EXPECT_GT(count_for(40), 0);
  for (const int64_t m : {1, 40, 7, 2, 40}) EXPECT_EQ(count_for(m), 0) << "M = " << m;
}

}  // namespace
}  // namespace nybble::harness
