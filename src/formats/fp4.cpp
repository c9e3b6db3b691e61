#include "formats/fp4.hpp"

#include <fmt/ranges.h>

namespace nybble::impl::formats {

GlobalScale::GlobalScale(const Tensor* tensor, const Layer& layer) : tensor_(tensor) {
  if (tensor == nullptr) return;
  const auto count = static_cast<int64_t>(tensor->elements());
  if (!tensor->float_type() || (count != 1 && count != layer.experts())) {
    fail(NYBBLE_BAD_FILE, "tensor '{}' is {}; it must hold one float, or one for each expert", tensor->name,
         tensor->type_and_shape());
  }
}

void GlobalScale::fill(int64_t expert, QuantizedMatrix& matrix) const {
  const float scale = tensor_ == nullptr
                          ? 1
                          : load(tensor_->float_type().value(), tensor_->data, tensor_->elements() == 1 ? 0 : expert);
  for (int64_t row = 0; row < matrix.format.n; ++row) store_unaligned(matrix.plane_row(scale_plane, row), 0, scale);
}

void set_fp4_reader(const Format& kind, const Tensor& codes, const Tensor& subscales, const Tensor* global_scale,
                    Layer& layer) {
  const Format format = layer.complete(kind);
  const Shape shape = layer.with_columns(format.groups);
  const char* type = kind.subscale == Subscale::e4m3 ? "F8_E4M3" : "F8_E8M0";
  if (subscales.shape != shape || (subscales.type != type && subscales.type != "U8")) {
    fail(NYBBLE_BAD_FILE, "tensor '{}' is {}; it must be {} or U8 [{}]", subscales.name, subscales.type_and_shape(),
         type, fmt::join(shape, ", "));
  }
  const GlobalScale global(global_scale, layer);
  layer.read = [=, &codes, &subscales, experts = layer.experts()](int64_t expert, const Threads& threads) {
    QuantizedMatrix matrix(format);
    copy_rows(codes.slab(expert, experts), format.code_row_bytes(), format.n, matrix.codes, threads);
    copy_rows(subscales.slab(expert, experts), format.groups, format.n, matrix.planes[subscale_plane], threads);
    global.fill(expert, matrix);
    return matrix;
  };
}

}  // namespace nybble::impl::formats
