// What MXFP4 and NVFP4 share, whoever writes them: w = E2M1[code] * subscale, and perhaps a scale for the whole matrix.
// MXFP8 has the same tensors, with float codes.
#pragma once

#include "formats/packing.hpp"

namespace nybble::impl::formats {

constexpr Format fp4_format(int64_t group_size, Subscale subscale) {
  return {.group_size = group_size,
          .scale_type = DType::f32,
          .family = Family::table,
          .subscale = subscale,
          .scale_span = whole_row,
          .table = e2m1_table};
}

inline constexpr Format mxfp4 = fp4_format(32, Subscale::e8m0);
inline constexpr Format nvfp4 = fp4_format(16, Subscale::e4m3);
inline constexpr Format mxfp8{.group_size = 32,
                              .scale_type = DType::f32,
                              .family = Family::floats,
                              .subscale = Subscale::e8m0,
                              .scale_span = whole_row,
                              .code_bits = 8};

// One number for a layer or one for each expert; 1 if there is no such tensor.
class GlobalScale {
 public:
  GlobalScale(const Tensor* tensor, const Layer& layer, float divisor = 1);

  // Every row gets its own copy, and so keeps it when matrices are joined.
  void fill(int64_t expert, QuantizedMatrix& matrix) const;

 private:
  const Tensor* tensor_;
  float divisor_;
};

struct Fp4Tensors {
  const Tensor& codes;
  const Tensor& subscales;
  const Tensor* global_scale = nullptr;
  float global_divisor = 1;
  bool high_nibble_first = false;
  bool tiled_subscales = false;  // as cuBLAS takes them
  Shape true_shape = {};         // no larger than that of the codes, if they are padded
};

// Whether the subscales of a layer could be in tiles without a change in their shape.
bool fills_whole_tiles(const Tensor& subscales);

// Completes a layer that has the shape of its codes.
void set_fp4_reader(const Format& kind, const Fp4Tensors& tensors, Layer& layer);

}  // namespace nybble::impl::formats
