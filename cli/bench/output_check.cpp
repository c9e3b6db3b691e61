#include "bench/output_check.hpp"

#include <algorithm>
#include <limits>

namespace nybble::cli {
namespace {

using harness::HostArray;

constexpr int64_t sampled_ranges = 64;
constexpr int64_t outputs_per_range = harness::min_accuracy_outputs / sampled_ranges;
constexpr int64_t sampled_rows = 32;

bool needs_sampling(const QuantizedMatrix& w) { return w.n() > sampled_ranges * outputs_per_range; }

QuantizedMatrix join_ranges(const QuantizedMatrix& w, const std::vector<int64_t>& starts, int64_t outputs) {
  std::vector<QuantizedMatrix> ranges;
  ranges.reserve(starts.size());
  for (const int64_t start : starts) ranges.push_back(w.slice_n(start, start + outputs));
  return join(ranges);
}

// The spacing of the type's values at 1.
double epsilon(DType dtype) { return dtype == DType::bf16 ? 0x1p-7 : dtype == DType::f16 ? 0x1p-10 : 0x1p-23; }

}  // namespace

OutputCheck::OutputCheck(const QuantizedMatrix& w)
    : range_starts_(harness::evenly_spaced(needs_sampling(w) ? sampled_ranges : 1, w.n() - outputs_per_range)),
      range_outputs_(needs_sampling(w) ? outputs_per_range : w.n()),
      ranges_(join_ranges(w, range_starts_, range_outputs_)) {}

harness::Accuracy OutputCheck::measure(const HostArray& x, const HostArray& y, const MatmulOptions& options) const {
  const std::vector<int64_t> rows = harness::evenly_spaced(std::min(sampled_rows, x.rows()), x.rows() - 1);
  const size_t size = size_of(y.dtype());
  HostArray sample(y.dtype(), std::ssize(rows), ranges_.n());
  std::byte* next = sample.bytes().data();
  for (const int64_t row : rows) {
    for (const int64_t start : range_starts_)
      next = std::copy_n(&y.row(row)[start * size], range_outputs_ * size, next);
  }

  harness::Accuracy accuracy =
      harness::measure_accuracy(sample, harness::exact_product(x.select_rows(rows), ranges_),
                                {x.rows(), x.dtype(), y.dtype(), options.batch_invariant, options.activations},
                                harness::may_round_table(ranges_, x.dtype()));
  // The promise is about averages. A product too small for it is held to two steps of its type.
  if (x.columns() < harness::min_accuracy_inputs || sample.rows() * sample.columns() < harness::min_accuracy_outputs) {
    const bool has_8_bits = options.activations == Activations::int8 || options.activations == Activations::fp8;
    accuracy.bound = std::max(accuracy.bound, 2 * epsilon(y.dtype())) * (has_8_bits ? 4 : 1);
  }
  if (y.count_not_finite() != 0) accuracy.error = std::numeric_limits<double>::quiet_NaN();
  return accuracy;
}

}  // namespace nybble::cli
