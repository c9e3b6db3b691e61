#include "bench/output_check.hpp"

#include <algorithm>
#include <limits>

namespace nybble::cli {
namespace {

using harness::HostArray;

constexpr int64_t sampled_bands = 64;
constexpr int64_t outputs_per_band = harness::min_accuracy_outputs / sampled_bands;
constexpr int64_t sampled_rows = 32;

bool needs_sampling(const QuantizedMatrix& w) { return w.n() > sampled_bands * outputs_per_band; }

QuantizedMatrix join_bands(const QuantizedMatrix& w, const std::vector<int64_t>& starts, int64_t outputs) {
  std::vector<QuantizedMatrix> bands;
  bands.reserve(starts.size());
  for (const int64_t start : starts) bands.push_back(w.slice_n(start, start + outputs));
  return join(bands);
}

// The spacing of the type's values at 1.
double epsilon(DType dtype) { return dtype == DType::bf16 ? 0x1p-7 : dtype == DType::f16 ? 0x1p-10 : 0x1p-23; }

}  // namespace

OutputCheck::OutputCheck(const QuantizedMatrix& w)
    : band_starts_(harness::evenly_spaced(needs_sampling(w) ? sampled_bands : 1, w.n() - outputs_per_band)),
      band_outputs_(needs_sampling(w) ? outputs_per_band : w.n()),
      bands_(join_bands(w, band_starts_, band_outputs_)) {}

harness::Accuracy OutputCheck::measure(const HostArray& x, const HostArray& y, const MatmulOptions& options) const {
  const std::vector<int64_t> rows = harness::evenly_spaced(std::min(sampled_rows, x.rows()), x.rows() - 1);
  const size_t size = size_of(y.dtype());
  HostArray sample(y.dtype(), std::ssize(rows), bands_.n());
  std::byte* next = sample.bytes().data();
  for (const int64_t row : rows) {
    for (const int64_t start : band_starts_) next = std::copy_n(&y.row(row)[start * size], band_outputs_ * size, next);
  }

  harness::Accuracy accuracy =
      harness::measure_accuracy(sample, harness::exact_product(x.select_rows(rows), bands_),
                                {x.rows(), x.dtype(), y.dtype(), options.batch_invariant, options.activations},
                                harness::may_round_table(bands_, x.dtype()));
  // The promise is about averages. A product too small for it is held to two steps of its type.
  if (x.columns() < harness::min_accuracy_inputs || sample.rows() * sample.columns() < harness::min_accuracy_outputs) {
    accuracy.bound =
        std::max(accuracy.bound, 2 * epsilon(y.dtype())) * (options.activations == Activations::int8 ? 4 : 1);
  }
  if (y.count_not_finite() != 0) accuracy.error = std::numeric_limits<double>::quiet_NaN();
  return accuracy;
}

}  // namespace nybble::cli
