// The promises that can be tried on any matrix and any device. In each check, `packed` is `matrix` on that device.
#pragma once

#include <nybble/matmul.hpp>

#include <string>

#include "harness/accuracy.hpp"

namespace nybble::harness {

enum class Outcome { passed, failed, skipped };

struct Verdict {
  std::string name;
  Outcome outcome = Outcome::failed;
  double figure = 0;   // what was measured: the error e, or a count of wrong elements or bytes
  std::string detail;  // the figure in words, or why the check was skipped
};

// Uploads x, multiplies with all the scratch that the call can use, poisoned, and downloads y.
HostArray multiply(const HostArray& x, const PackedMatrix& packed, DType y_type, MatmulOptions options = {});

// The same format and the same arrays.
bool same_matrix(const QuantizedMatrix& a, const QuantizedMatrix& b);

// Unpacking gives the same arrays, and dequantizing on the device the same f32 bits as on the host.
Verdict check_lossless(const QuantizedMatrix& matrix, const PackedMatrix& packed);

// The error on Gaussian x is within the promise. Skipped where K is too small for it.
Verdict check_accuracy(const QuantizedMatrix& matrix, const PackedMatrix& packed, const CallKind& kind);

// The same call gives the same bits.
Verdict check_repeatable(const PackedMatrix& packed, const CallKind& kind, int runs = 10);

// Each row of the batch has the bits that it has alone. Skipped where that is not promised.
Verdict check_rows_independent(const PackedMatrix& packed, const CallKind& kind);

// With strided, unaligned views amid NaN, and NaN in a c that beta = 0 leaves out, none reaches y and nothing around y
// is written.
Verdict check_stays_in_views(const PackedMatrix& packed, const CallKind& kind);

// NaN or infinity in a row of x fills that row of y, and changes no other.
Verdict check_nan_confined(const PackedMatrix& packed, const CallKind& kind);

}  // namespace nybble::harness
