#pragma once

#include <nybble/packed.hpp>

#include <vector>

#include "harness/timer/timer.hpp"

namespace nybble::harness {

// Copies of a packed matrix, used in turn. A model's weights come from memory, but one 4-bit matrix often fits in a
// cache, and reusing it would measure that.
class Rotation {
 public:
  static constexpr size_t target_bytes = 600'000'000;

  // A tiny matrix would need a huge graph to reach the bytes.
  struct Extent {
    // For one of several matrices that rotate together.
    Extent share(size_t own_bytes, size_t all_bytes) const {
      return {own_bytes * ((bytes - 1) / all_bytes + 1), max_copies};
    }

    size_t bytes;
    size_t max_copies;
  };
  static constexpr Extent usual{target_bytes, 512};

  // `weight_bytes` of each copy can be read, even where the blob is smaller.
  Rotation(const PackedMatrix& w, size_t weight_bytes, Timer& timer, Extent extent = usual);

  int64_t size() const { return std::ssize(copies_); }
  const PackedMatrix& next() { return copies_[turn_++ % copies_.size()]; }

  // Makes every copy follow the plan.
  void force(const std::string& plan);

 private:
  Buffer memory_;
  std::vector<PackedMatrix> copies_;
  size_t turn_ = 0;
};

// The same for its weights as a dense array.
class DenseRotation {
 public:
  DenseRotation(const PackedMatrix& w, DType dtype, Timer& timer, Rotation::Extent extent);

  int64_t size() const { return copies_; }
  View next();

 private:
  View first_;
  size_t stride_;
  int64_t copies_;
  Buffer memory_;
  int64_t turn_ = 0;
};

}  // namespace nybble::harness
