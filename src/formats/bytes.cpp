// Eight-bit codes that are a tensor by themselves, beside their scales: w = weight * weight_scale.
//
// The codes are E4M3 numbers or, from compressed-tensors, signed integers. A scale serves the whole matrix, a row, a
// group or a block of rows and columns. DeepSeek's name for it is weight_scale_inv, though it multiplies too. Where the
// scales are bytes, they are the exponents of MXFP8.
#include <cstring>

#include "formats/fp4.hpp"
#include "formats/group_size.hpp"

namespace nybble::impl::formats {
namespace {

// Of each matrix, as [rows, columns].
std::pair<int64_t, int64_t> grid_of(const Tensor& scales, const Layer& layer) {
  Shape shape = scales.shape;
  const bool is_stack = layer.shape.size() == 3;
  if (scales.elements() > 0 && (!is_stack || (!shape.empty() && shape[0] == layer.experts()))) {
    if (is_stack) shape.erase(shape.begin());
    if (shape.size() == 4 && shape[1] == 1 && shape[3] == 1) return {shape[0], shape[2]};  // ModelOpt's blocks
    if (shape.size() == 2) return {shape[0], shape[1]};
    if (shape.empty() || shape == Shape{1} || shape == Shape{layer.n()}) return {shape.empty() ? 1 : shape[0], 1};
  }
  fail(NYBBLE_BAD_FILE, "tensor '{}' is {}; it must have a scale for the matrix, each row, or each group or block",
       scales.name, scales.type_and_shape());
}

struct ByteLayer {
  QuantizedMatrix operator()(int64_t expert, const Threads& threads) const {
    QuantizedMatrix matrix(format);
    copy_rows(codes->slab(expert, experts), format.k, format.n, matrix.codes, threads);
    const Plane plane = format.has_subscales() ? subscale_plane : scale_plane;
    const int64_t row_bytes = format.shape_of(plane).row_bytes();
    threads.for_each(format.n, row_bytes, [&](int64_t row) {
      std::memcpy(matrix.plane_row(plane, row), scales->slab(expert, experts) + row / block_rows * row_bytes,
                  row_bytes);
      if (format.has_subscales()) store_unaligned(matrix.plane_row(scale_plane, row), 0, 1.0F);
      if (zeros != nullptr) {
        std::memcpy(matrix.zero_row(row), zeros->slab(expert, experts) + row / block_rows * format.groups,
                    format.groups);
      }
    });
    return matrix;
  }

  Format format;
  int64_t experts;
  int64_t block_rows;
  const Tensor* codes;
  const Tensor* scales;
  const Tensor* zeros;
};

}  // namespace

bool recognize_bytes(const Module& module, const Writer& writer, Layer& layer) {
  const Tensor* codes = module.find("weight");
  const char* scale_name = module.find("weight_scale") != nullptr ? "weight_scale" : "weight_scale_inv";
  const Tensor* scales = module.find(scale_name);
  if (codes == nullptr || scales == nullptr || codes->shape.size() < 2) return false;
  const bool is_float = codes->type == "F8_E4M3";
  const bool has_exponents = is_float && (scales->type == "U8" || scales->type == "F8_E8M0");
  // Other writers hide pairs of 4-bit codes in I8.
  const bool is_integer = codes->type == "I8" && writer.name == "compressed-tensors";
  if (!(is_float || is_integer) || !(has_exponents || scales->float_type())) return false;

  layer.format = is_integer ? "compressed-tensors int8" : "FP8";
  layer.set_shape(codes->shape);
  is_float ? module.allow_only({"weight", scale_name}) : module.allow_only({"weight", scale_name, "weight_zero_point"});
  const auto [blocks, groups] = grid_of(*scales, layer);
  const bool has_zeros = is_integer && (writer.always_has_zeros || module.find("weight_zero_point") != nullptr);
  const Tensor* zeros = has_zeros ? &module.get("weight_zero_point", "I8", scales->shape) : nullptr;

  Format kind = has_exponents ? mxfp8 : Format{.scale_type = scales->float_type().value(), .code_bits = 8};
  kind.group_size = group_size_of(layer.k(), groups, false, writer);
  kind.family = is_float ? Family::floats : Family::zero_point;
  kind.signed_codes = is_integer;
  kind.has_zeros = has_zeros;
  if (has_exponents && kind.group_size == mxfp8.group_size) layer.format = "MXFP8";
  const int64_t block_rows = rows_per_block(layer.n(), blocks, writer);
  if (has_exponents && writer.may_tile_scales && fills_whole_tiles(*scales)) {
    fail(NYBBLE_UNSUPPORTED,
         "it is from ModelOpt's export for single files, which does not record whether the scales are in tiles");
  }
  layer.read = ByteLayer{layer.complete(kind, groups), layer.experts(), block_rows, codes, scales, zeros};
  return true;
}

}  // namespace nybble::impl::formats
