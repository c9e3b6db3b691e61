#pragma once

#include <nybble/matrix.hpp>

#include <vector>

#include "harness/accuracy.hpp"

namespace nybble::cli {

// Compares products of one matrix with float64: all of a small one, and of a large one a sample that runs from its
// first row and column to its last.
class OutputCheck {
 public:
  explicit OutputCheck(const QuantizedMatrix& w);

  // The error is NaN if any output at all, sampled or not, is not finite.
  harness::Accuracy measure(const harness::HostArray& x, const harness::HostArray& y,
                            const MatmulOptions& options) const;

 private:
  std::vector<int64_t> range_starts_;
  int64_t range_outputs_;
  QuantizedMatrix ranges_;
};

}  // namespace nybble::cli
