// Host memory for weights. Faulting in fresh 4 KiB pages takes longer than packing what goes into them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace nybble::impl {

// A hint, for memory that has not been touched yet. Returns `memory`.
void* prefer_huge_pages(void* memory, size_t bytes);

// Large arrays are mapped from the system, so that the threads which first write to their pages clear them. The heap
// would also keep a freed one as a hole that the next layer may not fit.
void* allocate_zeros(size_t bytes);
void free_zeros(void* memory, size_t bytes) noexcept;

template <class Value>
struct ZeroedAllocator {
  using value_type = Value;

  Value* allocate(size_t count) { return static_cast<Value*>(allocate_zeros(count * sizeof(Value))); }
  void deallocate(Value* memory, size_t count) { free_zeros(memory, count * sizeof(Value)); }
  void construct(Value* /*already_zero*/) {}

  bool operator==(const ZeroedAllocator&) const = default;
};

// Starts out as zeros. What it regains after shrinking would not.
using HostBytes = std::vector<uint8_t, ZeroedAllocator<uint8_t>>;

}  // namespace nybble::impl
