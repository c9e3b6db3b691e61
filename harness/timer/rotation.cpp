#include "harness/timer/rotation.hpp"

#include <nybble/unstable.hpp>

#include <algorithm>

namespace nybble::harness {
namespace {

size_t ceil_div(size_t a, size_t b) { return (a + b - 1) / b; }

size_t aligned(size_t bytes) {
  constexpr size_t alignment = 256;  // as an allocation of its own would have
  return ceil_div(bytes, alignment) * alignment;
}

size_t copy_stride(const PackedMatrix& w, size_t weight_bytes) {
  return aligned(std::max(w.blob().bytes, weight_bytes));
}

// A matrix that is mostly padding would need a huge allocation to reach the bytes.
size_t count_copies(size_t weight_bytes, size_t stride, Rotation::Extent extent) {
  return std::min({ceil_div(extent.bytes, weight_bytes), extent.max_copies, ceil_div(2 * extent.bytes, stride)});
}

}  // namespace

Rotation::Rotation(const PackedMatrix& w, size_t weight_bytes, Timer& timer, Extent extent)
    : memory_(w.device(),
              count_copies(weight_bytes, copy_stride(w, weight_bytes), extent) * copy_stride(w, weight_bytes)) {
  const Memory blob = w.blob();
  for (size_t offset = 0; offset < memory_.bytes(); offset += copy_stride(w, weight_bytes)) {
    const Memory copy{memory_.data(), blob.bytes, offset};
    timer.copy(copy, blob);
    copies_.push_back(attach(w.device(), w.descriptor(), copy));
  }
  timer.wait();
}

void Rotation::force(const std::string& plan) {
  for (PackedMatrix& copy : copies_) copy = unstable::force(copy, plan);
}

DenseRotation::DenseRotation(const PackedMatrix& w, DType dtype, Timer& timer, Rotation::Extent extent)
    : first_{nullptr, dtype, w.n(), w.k()},
      stride_(aligned(w.n() * w.k() * size_of(dtype))),
      copies_(static_cast<int64_t>(count_copies(stride_, stride_, extent))),
      memory_(w.device(), copies_ * stride_) {
  first_.data = memory_.data();
  for (int64_t copy = 0; copy < copies_; ++copy) w.dequantize(next(), timer.stream());
  timer.wait();
}

View DenseRotation::next() {
  View copy = first_;
  copy.offset = turn_++ % copies_ * stride_;
  return copy;
}

}  // namespace nybble::harness
