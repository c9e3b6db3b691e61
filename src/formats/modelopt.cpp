// The FP4 of NVIDIA's ModelOpt, and of Quark under the same names. NVFP4 is E2M1[weight] * (weight_scale *
// weight_scale_2), and MXFP4 has bytes for its weight_scale, and no second one.
#include "formats/fp4.hpp"

namespace nybble::impl::formats {

bool recognize_modelopt(const Module& module, const Writer& writer, Layer& layer) {
  const Tensor* weight = module.find("weight");
  const Tensor* subscales = module.find("weight_scale");
  if (weight == nullptr || subscales == nullptr || weight->type != "U8") return false;
  const bool is_quark = writer.name == "Quark";
  if (subscales->float_type() && !is_quark) {
    layer.format = "ModelOpt INT4";
    fail(NYBBLE_UNSUPPORTED, "it is ModelOpt's INT4 AWQ, which is not AutoAWQ's layout");
  }
  const bool is_nvfp4 = subscales->type == "F8_E4M3";
  layer.format = fmt::format("{} {}", is_quark ? "Quark" : "ModelOpt", is_nvfp4 ? "NVFP4" : "MXFP4");
  meaning_of(writer.codes_in_bytes, module, {meaning::e2m1}, layer);
  layer.set_shape(unpacked_shape(*weight, 2));
  if (is_nvfp4 && writer.may_tile_scales && fills_whole_tiles(*subscales)) {
    fail(NYBBLE_UNSUPPORTED,
         "it is from ModelOpt's export for single files, which does not record whether the scales are in tiles");
  }
  set_fp4_reader(is_nvfp4 ? nvfp4 : mxfp4, {*weight, *subscales, is_nvfp4 ? &module.get("weight_scale_2") : nullptr},
                 layer);
  is_nvfp4 ? module.allow_only({"weight", "weight_scale", "weight_scale_2"})
           : module.allow_only({"weight", "weight_scale"});
  return true;
}

}  // namespace nybble::impl::formats
