// The operation that every backend implements: y = alpha * x * w^T + beta * c + bias.
#pragma once

#include <nybble/matmul.h>

#include <cstddef>

#include "core/gate.hpp"
#include "core/matrix.hpp"
#include "core/threads.hpp"
#include "core/view.hpp"

namespace nybble::impl {

// What turns a finished sum into an element of y. Kernels take it by value.
struct Epilogue {
  constexpr Epilogue slice_rows(int64_t first, int64_t count) const {
    return {y.slice_rows(first, count), c.empty() ? c : c.slice_rows(first, count), bias, alpha, beta, gate};
  }

  View y = {};
  View c = {};     // empty unless it is to be read
  View bias = {};  // empty if there is none; it has a row for each expert, in the order in which the caller has the
                   // weights' rows
  float alpha = 1;
  float beta = 0;
  Gate gate = {};
};

enum class Activations : nybble_activations {
  int16 = NYBBLE_ACTIVATIONS_INT16,
  int8 = NYBBLE_ACTIVATIONS_INT8,
  f32 = NYBBLE_ACTIVATIONS_F32,
  fp8 = NYBBLE_ACTIVATIONS_FP8
};

struct MatmulOptions {
  void* stream = nullptr;
  Memory scratch = {};
  bool batch_invariant = false;
  bool overlap_launches = true;
  Threads threads = {};
  Activations activations = Activations::int16;
  bool blob_unchanged = false;
  View x_scales = {};  // f32, with a row for each of an E4M3 x
};

// Checks the views against each other and a matrix's shape. `c` and `bias` are null where the caller gave none.
Epilogue make_epilogue(const View& x, const Format& w, const Gate& gate, const View& y, float alpha, float beta,
                       const View* c, const View* bias);

// The part of that which concerns y and c alone.
Epilogue make_epilogue(const View& y, float alpha, float beta, const View* c);

// `scales` is null where the caller gave none. One scale for all rows becomes a view that repeats it.
View make_x_scales(const View& x, const View* scales, const View& y);

// bf16 and f32 activations span all of fp32's range, so kernels count their sums in this unit. That leaves room for
// terms that cancel, and for a scale or an alpha that is applied later.
inline constexpr float sum_unit = 0x1p11F;

// Without a gate. `sum` counts in sum_unit. Real is float or double.
template <class Real>
void finish(const Epilogue& epilogue, int64_t token, int64_t output, Real sum) {
  Real value = epilogue.alpha * sum * sum_unit;
  if (!epilogue.c.empty()) value += epilogue.beta * load<Real>(epilogue.c.dtype, epilogue.c.row(token), output);
  if (!epilogue.bias.empty()) value += load<Real>(epilogue.bias.dtype, epilogue.bias.data, output);
  store(epilogue.y.dtype, epilogue.y.row(token), output, value);
}

// In float64, from the exactly dequantized weights.
void reference_matmul(const View& x, const QuantizedMatrix& w, const Epilogue& epilogue, const MatmulOptions& options);

}  // namespace nybble::impl
