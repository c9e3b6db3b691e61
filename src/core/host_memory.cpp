#include "core/host_memory.hpp"

#include <sys/mman.h>

#include <cstdlib>
#include <memory>
#include <new>

namespace nybble::impl {
namespace {

constexpr size_t huge_page = 2 << 20;
constexpr size_t least_mapped_bytes = 2 * huge_page;

}  // namespace

void* prefer_huge_pages(void* memory, size_t bytes) {
  if (void* first = memory; std::align(huge_page, huge_page, first, bytes) != nullptr) {
    madvise(first, bytes / huge_page * huge_page, MADV_HUGEPAGE);
  }
  return memory;
}

void* allocate_zeros(size_t bytes) {
  if (bytes < least_mapped_bytes) {
    void* memory = std::calloc(bytes, 1);
    return memory != nullptr ? memory : throw std::bad_alloc();
  }
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return memory != MAP_FAILED ? prefer_huge_pages(memory, bytes) : throw std::bad_alloc();
}

void free_zeros(void* memory, size_t bytes) noexcept {
  if (bytes < least_mapped_bytes) return std::free(memory);
  munmap(memory, bytes);
}

}  // namespace nybble::impl
