#include "harness/accuracy.hpp"

#include <algorithm>
#include <cmath>
#include <vector>

namespace nybble::harness {
namespace {

double promised_error(const CallKind& kind, bool rounded_table, double rounding) {
  if (may_take_fp8(kind)) return fp8_error;
  if (kind.activations == Activations::int8) return int8_error + 2 * rounding;
  if (kind.x_type == DType::f32) return kind.y_type == DType::f32 ? f32_error : f32_error + rounding;
  return (may_round_weights(kind) ? 2 : rounded_table ? 1.4 : 1.1) * rounding;
}

}  // namespace

bool may_round_table(const QuantizedMatrix& w, DType x_type) {
  if (w.wide_arrays().table == nullptr) return false;
  const View table{w.wide_arrays().table, DType::f32, 1, 16};
  return HostArray(x_type, table).values() != HostArray(DType::f32, table).values();
}

double relative_error(const HostArray& values, const HostArray& exact) {
  const std::vector<double> got = values.values();
  const std::vector<double> wanted = exact.values();
  double squared_error = 0;
  double squared_norm = 0;
  for (size_t i = 0; i < wanted.size(); ++i) {
    squared_error += (got.at(i) - wanted[i]) * (got[i] - wanted[i]);
    squared_norm += wanted[i] * wanted[i];
  }
  return squared_error == 0 ? 0 : std::sqrt(squared_error / squared_norm);
}

HostArray exact_product(const HostArray& x, const QuantizedMatrix& w) {
  HostArray y(DType::f64, x.rows(), w.n());
  reference_matmul(x.view(), w, y.view());
  return y;
}

Accuracy measure_accuracy(const HostArray& y, const HostArray& exact, const CallKind& kind, bool rounded_table) {
  const HostArray rounded(kind.y_type == DType::f32 ? kind.x_type : kind.y_type, exact.view());
  const double rounding = relative_error(rounded, exact);
  return {relative_error(y, exact), rounding, promised_error(kind, rounded_table, rounding)};
}

std::vector<int64_t> evenly_spaced(int64_t count, int64_t last) {
  std::vector<int64_t> positions(count);
  for (int64_t i = 1; i < count; ++i) positions[i] = i * last / (count - 1);
  return positions;
}

Accuracy sample_accuracy(const HostArray& x, const QuantizedMatrix& w, const HostArray& y) {
  constexpr int64_t min_rows = 8;
  const int64_t count = std::min(x.rows(), std::max(min_rows, min_accuracy_outputs / w.n() + 1));
  const std::vector<int64_t> rows = evenly_spaced(count, x.rows() - 1);
  return measure_accuracy(y.select_rows(rows), exact_product(x.select_rows(rows), w), {x.rows(), x.dtype(), y.dtype()},
                          may_round_table(w, x.dtype()));
}

}  // namespace nybble::harness
