// The accuracy promise, and the measure in which it is stated.
#pragma once

#include <nybble/matmul.hpp>

#include <vector>

#include "harness/host_array.hpp"

namespace nybble::harness {

// The promise holds on Gaussian data, from this many inputs and when averaged over this many outputs.
inline constexpr int64_t min_accuracy_inputs = 256;
inline constexpr int64_t min_accuracy_outputs = 2048;

// What is promised for f32 x and y.
inline constexpr double f32_error = 1e-4;

// What 8-bit activations may add. FP8 also rounds the weights.
inline constexpr double int8_error = 7e-3;
inline constexpr double fp8_error = 4.5e-2;

// All that the promise depends on.
struct CallKind {
  int64_t m = 1;
  DType x_type = DType::f16;
  DType y_type = DType::f16;
  bool batch_invariant = false;
  Activations activations = Activations::int16;
};

struct Accuracy {
  bool kept() const { return error <= bound; }  // not if the error is NaN

  double error = 0;     // e: the relative L2 error against float64
  double rounding = 0;  // r: that of merely rounding the exact result to y's type, or to x's where y is f32
  double bound = 0;     // the largest e that is promised
};

// Whether the call is allowed to round the weights to x's type.
constexpr bool may_round_weights(const CallKind& kind) {
  return kind.x_type != DType::f32 && (kind.m > 16 || kind.batch_invariant);
}

// Whether it is allowed to round both x and the weights to FP8.
constexpr bool may_take_fp8(const CallKind& kind) {
  return kind.activations == Activations::fp8 &&
         (kind.m > (kind.x_type == DType::f32 ? 8 : 16) || kind.batch_invariant);
}

// Whether the matrix has a table that x's 16-bit type cannot hold, which any call may round.
bool may_round_table(const QuantizedMatrix& w, DType x_type);

double relative_error(const HostArray& values, const HostArray& exact);

// x * w^T in float64.
HostArray exact_product(const HostArray& x, const QuantizedMatrix& w);

// `y` and `exact` hold any rows that came from calls of this kind.
Accuracy measure_accuracy(const HostArray& y, const HostArray& exact, const CallKind& kind, bool rounded_table = false);

// `count` positions, the first 0 and, if there are several, the last `last`.
std::vector<int64_t> evenly_spaced(int64_t count, int64_t last);

// For one call's y = x * w^T, on as few rows as suffice, spread from the first to the last. Quick at any M.
Accuracy sample_accuracy(const HostArray& x, const QuantizedMatrix& w, const HostArray& y);

}  // namespace nybble::harness
