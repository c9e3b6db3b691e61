#include "core/host_memory.hpp"

#include <sys/mman.h>

#include <memory>

namespace nybble::impl {

void* prefer_huge_pages(void* memory, size_t bytes) {
  constexpr size_t huge_page = 2 << 20;
  if (void* first = memory; memory != nullptr && std::align(huge_page, huge_page, first, bytes) != nullptr) {
    madvise(first, bytes / huge_page * huge_page, MADV_HUGEPAGE);
  }
  return memory;
}

}  // namespace nybble::impl
