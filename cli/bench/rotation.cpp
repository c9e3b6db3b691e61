#include "bench/rotation.hpp"

#include <nybble/unstable.hpp>

#include <algorithm>

namespace nybble::cli {
namespace {

size_t ceil_div(size_t a, size_t b) { return (a + b - 1) / b; }

size_t copy_stride(const PackedMatrix& w, size_t weight_bytes) {
  constexpr size_t alignment = 256;  // as an allocation of its own would have
  return ceil_div(std::max(w.blob().bytes, weight_bytes), alignment) * alignment;
}

// A tiny matrix would need a huge graph to reach the target, and one that is mostly padding a huge allocation.
size_t count_copies(const PackedMatrix& w, size_t weight_bytes) {
  constexpr size_t max_copies = 512;
  return std::min({ceil_div(Rotation::target_bytes, weight_bytes), max_copies,
                   ceil_div(2 * Rotation::target_bytes, copy_stride(w, weight_bytes))});
}

}  // namespace

Rotation::Rotation(const PackedMatrix& w, size_t weight_bytes, Timer& timer)
    : memory_(w.device(), count_copies(w, weight_bytes) * copy_stride(w, weight_bytes)) {
  const Memory blob = w.blob();
  for (size_t offset = 0; offset < memory_.bytes(); offset += copy_stride(w, weight_bytes)) {
    void* copy = static_cast<std::byte*>(memory_.data()) + offset;
    timer.copy(copy, blob.data, blob.bytes);
    copies_.push_back(attach(w.device(), w.descriptor(), {copy, blob.bytes}));
  }
  timer.wait();
}

void Rotation::force(const std::string& plan) {
  for (PackedMatrix& copy : copies_) copy = unstable::force(copy, plan);
}

}  // namespace nybble::cli
