// NVIDIA ModelOpt's NVFP4: w = E2M1[weight] * (weight_scale * weight_scale_2).
#include "formats/fp4.hpp"

namespace nybble::impl::formats {

bool recognize_modelopt(const Module& module, const Config& /*config*/, Layer& layer) {
  const Tensor* weight = module.find("weight");
  const Tensor* subscales = module.find("weight_scale");
  if (weight == nullptr || subscales == nullptr || weight->type != "U8") return false;
  if (subscales->float_type()) {
    layer.format = "ModelOpt INT4";
    fail(NYBBLE_UNSUPPORTED, "it is ModelOpt's INT4 AWQ, which is not AutoAWQ's layout");
  }
  if (subscales->type != "F8_E4M3") return false;
  layer.format = "ModelOpt NVFP4";
  layer.set_shape(unpacked_shape(*weight, 2));
  module.allow_only({"weight", "weight_scale", "weight_scale_2"});
  set_fp4_reader(nvfp4, *weight, *subscales, &module.get("weight_scale_2"), layer);
  return true;
}

}  // namespace nybble::impl::formats
