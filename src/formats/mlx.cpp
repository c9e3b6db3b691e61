// MLX: weight U32 [N, K / 8]. Its affine mode has w = scales * code + biases, and its others are MXFP4 and NVFP4.
#include "formats/fp4.hpp"
#include "formats/group_size.hpp"

namespace nybble::impl::formats {
namespace {

// With byte scales, the words in a group tell the mode.
void recognize_fp4(const Module& module, const Tensor& weight, const Tensor& scales, Layer& layer) {
  const int64_t groups = scales.shape.empty() ? 0 : scales.shape.back();
  if (layer.k() == 64 * groups) {
    layer = {.format = "MLX MXFP8"};
    fail(NYBBLE_UNSUPPORTED, "it is MLX in the mxfp8 mode");
  }
  const bool is_nvfp4 = layer.k() == nvfp4.group_size * groups;
  layer.format = is_nvfp4 ? "MLX NVFP4" : "MLX MXFP4";
  is_nvfp4 ? module.allow_only({"weight", "scales", "global_scale"}) : module.allow_only({"weight", "scales"});
  // Its global scale is the largest weight, which is the largest E4M3 number times the largest level.
  set_fp4_reader(is_nvfp4 ? nvfp4 : mxfp4, {weight, scales, module.find("global_scale"), 448 * 6}, layer);
}

// Four bits in groups of 64 have the very shapes of eight bits in groups of 32.
void require_4_bits(const Module& module, const Writer& writer, const Tensor& scales, Layer& layer) {
  const auto [bits, group_size] = writer.mlx.of(module.stem).value_or(MlxLabel{});
  const int64_t groups = scales.shape.empty() ? 0 : scales.shape.back();
  if (bits == 4 && group_size && groups > 0 && layer.k() % groups == 0 && layer.k() / groups != *group_size) {
    layer = {.format = "MLX"};
    fail(NYBBLE_UNSUPPORTED,
         "its shapes are not those of 4 bits in groups of {}, and the config gives it no other bits", *group_size);
  }
  if (bits == 4) return;
  layer = {.format = bits ? fmt::format("MLX {}-bit", *bits) : "MLX"};
  if (bits) fail(NYBBLE_UNSUPPORTED, "it is {}-bit MLX", *bits);
  fail(NYBBLE_BAD_FILE, "MLX's shapes do not tell how many bits it has; put the model's config.json beside it");
}

void recognize_affine(const Module& module, const Tensor& weight, const Tensor& scales, Layer& layer) {
  module.allow_only({"weight", "scales", "biases"});
  const int64_t groups = scales.shape.empty() ? 0 : scales.shape.back();
  const DType type = module.get_floats("scales", layer.with_columns(groups)).float_type().value();
  const Tensor& offsets = module.get("biases", scales.type, scales.shape);
  const Format format =
      layer.complete({.group_size = even_group_size(layer.k(), groups), .scale_type = type, .family = Family::offset});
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
    require_4_bits(module, writer, scales, layer);
    recognize_affine(module, *weight, scales, layer);
  }
  return true;
}

}  // namespace nybble::impl::formats
