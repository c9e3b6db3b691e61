// MLX: each row of `weight` is a stream of codes, in U32. Its affine mode has w = scales * code + biases, and its
// others are MXFP4, NVFP4 and MXFP8.
#include <utility>

#include "formats/fp4.hpp"
#include "formats/group_size.hpp"

namespace nybble::impl::formats {
namespace {

// With byte scales, the words in a group tell the mode.
void recognize_fp4(const Module& module, const Tensor& weight, const Tensor& scales, Layer& layer) {
  const int64_t groups = scales.shape.empty() ? 0 : scales.shape.back();
  if (layer.k() == 64 * groups) {
    layer.format = "MLX MXFP8";
    layer.set_shape(unpacked_shape(weight, 4));
    module.allow_only({"weight", "scales"});
    return set_fp4_reader(mxfp8, {weight, scales}, layer);
  }
  const bool is_nvfp4 = layer.k() == nvfp4.group_size * groups;
  layer.format = is_nvfp4 ? "MLX NVFP4" : "MLX MXFP4";
  is_nvfp4 ? module.allow_only({"weight", "scales", "global_scale"}) : module.allow_only({"weight", "scales"});
  // Its global scale is the largest weight, which is the largest E4M3 number times the largest level.
  set_fp4_reader(is_nvfp4 ? nvfp4 : mxfp4, {weight, scales, module.find("global_scale"), 448 * 6}, layer);
}

// Four bits in groups of 64 have the very shapes of eight bits in groups of 32.
int bits_of(const Module& module, const Writer& writer, const Tensor& scales, Layer& layer) {
  const auto [bits, group_size] = writer.mlx.of(module.stem).value_or(MlxLabel{});
  const Shape shape = std::exchange(layer.shape, {});
  if (!bits)
    fail(NYBBLE_BAD_FILE, "MLX's shapes do not tell how many bits it has; put the model's config.json beside it");
  if (*bits != 4) layer.format = fmt::format("MLX {}-bit", *bits);
  if (*bits != 4 && *bits != 5 && *bits != 6 && *bits != 8) fail(NYBBLE_UNSUPPORTED, "it is {}-bit MLX", *bits);

  const int64_t row_bits = 4 * shape.back();
  const int64_t k = row_bits / *bits;
  const int64_t groups = scales.shape.empty() ? 0 : scales.shape.back();
  if (row_bits % *bits != 0 || (group_size && groups > 0 && k % groups == 0 && k / groups != *group_size)) {
    fail(NYBBLE_UNSUPPORTED,
         "its shapes are not those of {} bits in groups of {}, and the config gives it no other bits", *bits,
         group_size.value_or(64));
  }
  layer.shape = shape;
  layer.shape.back() = k;
  return static_cast<int>(*bits);
}

void recognize_affine(const Module& module, const Tensor& weight, const Tensor& scales, int bits, Layer& layer) {
  module.allow_only({"weight", "scales", "biases"});
  const int64_t groups = scales.shape.empty() ? 0 : scales.shape.back();
  const DType type = module.get_floats("scales", layer.with_columns(groups)).float_type().value();
  const Tensor& offsets = module.get("biases", scales.type, scales.shape);
  const Format format = layer.complete({.group_size = even_group_size(layer.k(), groups),
                                        .scale_type = type,
                                        .family = Family::offset,
                                        .code_bits = bits});
  layer.read = [=, &weight, &scales, &offsets, experts = layer.experts()](int64_t expert, const Threads& threads) {
    QuantizedMatrix matrix(format);
    const int64_t plane_bytes = format.shape_of(scale_plane).row_bytes();
    copy_rows(weight.slab(expert, experts), format.code_row_bytes(), format.n, matrix.codes, threads);
    copy_rows(scales.slab(expert, experts), plane_bytes, format.n, matrix.planes[scale_plane], threads);
    copy_rows(offsets.slab(expert, experts), plane_bytes, format.n, matrix.planes[offset_plane], threads);
    return matrix;
  };
}

}  // namespace

bool recognize_mlx(const Module& module, const Writer& writer, Layer& layer) {
  const Tensor* weight = module.find("weight");
  if (weight == nullptr || weight->type != "U32" || weight->shape.size() < 2) return false;
  layer.format = "MLX";
  layer.set_shape(unpacked_shape(*weight, 8));
  if (const Tensor& scales = module.get("scales"); scales.type == "U8") {
    recognize_fp4(module, *weight, scales, layer);
  } else {
    recognize_affine(module, *weight, scales, bits_of(module, writer, scales, layer), layer);
  }
  return true;
}

}  // namespace nybble::impl::formats
