#include "core/operation.hpp"

#include <numeric>
#include <vector>

#include "core/error.hpp"

namespace nybble::impl {

Epilogue make_epilogue(const View& y, float alpha, float beta, const View* c) {
  require_writable("y", y);
  Epilogue epilogue{.y = y, .alpha = alpha, .beta = beta};
  require(c != nullptr || beta == 0, "beta is {} but there is no c; pass c, or leave beta at 0", beta);
  if (c != nullptr) {
    require_shape("c", *c, y.rows, y.columns);
    require(*c == y || !overlap(*c, y), "c overlaps y; it must be y itself, or share no memory with it");
    if (beta != 0) epilogue.c = *c;
  }
  return epilogue;
}

Epilogue make_epilogue(const View& x, const Format& w, const Gate& gate, const View& y, float alpha, float beta,
                       const View* c, const View* bias) {
  require(x.columns == w.k, "x is {} x {}, but the matrix has {} inputs; x must have that many columns", x.rows,
          x.columns, w.k);
  require_shape("y", y, x.rows, gate.outputs(w.n));
  Epilogue epilogue = make_epilogue(y, alpha, beta, c);
  require(!overlap(x, y), "x overlaps y; they must share no memory");
  require(beta == 0 || !gate.exists(), "beta is {}, but a matrix with a gate or an activation takes no c", beta);
  epilogue.gate = gate;
  if (bias != nullptr) {
    require_shape("the bias", *bias, 1, w.n);
    require(!overlap(*bias, y), "the bias overlaps y; they must share no memory");
    epilogue.bias = *bias;
  }
  return epilogue;
}

View make_x_scales(const View& x, const View* scales, const View& y) {
  if (x.dtype != DType::e4m3) {
    require(scales == nullptr, "there are x_scales, but x is {}; only an e4m3 x takes them", name_of(x.dtype));
    return {};
  }
  require(scales != nullptr, "x is e4m3, but there are no x_scales; pass one for each row, or one for all");
  require(scales->dtype == DType::f32, "x_scales is {}; it must be f32", name_of(scales->dtype));
  require_shape("x_scales", *scales, scales->rows == 1 ? 1 : x.rows, 1);
  require(!overlap(*scales, y), "x_scales overlaps y; they must share no memory");
  return {scales->data, DType::f32, x.rows, 1, scales->rows == 1 ? 0 : scales->row_stride, scales->buffer};
}

void reference_matmul(const View& x, const QuantizedMatrix& w, const Epilogue& epilogue, const MatmulOptions& options) {
  if (x.empty()) return;
  const int64_t k = w.format.k;
  std::vector<double> activations(x.rows * k);
  convert(x, {reinterpret_cast<std::byte*>(activations.data()), DType::f64, x.rows, k, k});
  options.threads.for_each(w.format.n, x.rows * k, [&](int64_t output) {
    std::vector<double> weights(k);
    w.for_each_weight(output, [&](int64_t input, Affine affine, double level) {
      weights[input] = affine.scale * level + affine.offset;
    });
    for (int64_t token = 0; token < x.rows; ++token) {
      const double sum = std::transform_reduce(weights.begin(), weights.end(), activations.begin() + token * k, 0.0);
      const double scale = options.x_scales.empty() ? 1 : load(DType::f32, options.x_scales.row(token), 0);
      finish(epilogue, token, output, sum * scale / sum_unit);
    }
  });
}

}  // namespace nybble::impl
