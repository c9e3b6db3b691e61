// Host memory for weights. Faulting in fresh 4 KiB pages takes longer than packing what goes into them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <new>
#include <vector>

namespace nybble::impl {

// A hint, for memory that has not been touched yet. Returns `memory`, which may be null.
void* prefer_huge_pages(void* memory, size_t bytes);

// Leaves the zeroing to calloc, and so a large array's pages to the threads that first write to them.
template <class Value>
struct ZeroedAllocator {
  using value_type = Value;

  Value* allocate(size_t count) {
    void* memory = prefer_huge_pages(std::calloc(count, sizeof(Value)), count * sizeof(Value));
    return memory != nullptr ? static_cast<Value*>(memory) : throw std::bad_alloc();
  }
  void deallocate(Value* memory, size_t /*count*/) { std::free(memory); }
  void construct(Value* /*already_zero*/) {}

  bool operator==(const ZeroedAllocator&) const = default;
};

// Starts out as zeros. What it regains after shrinking would not.
using HostBytes = std::vector<uint8_t, ZeroedAllocator<uint8_t>>;

}  // namespace nybble::impl
