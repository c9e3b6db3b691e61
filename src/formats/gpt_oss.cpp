// gpt-oss's MXFP4 experts: blocks U8 [E, N, K / 32, 16] and scales U8 [E, N, K / 32].
#include "formats/fp4.hpp"

namespace nybble::impl::formats {

bool recognize_gpt_oss(const Module& module, const Writer& /*writer*/, Layer& layer) {
  const Tensor* blocks = module.find("blocks");
  if (blocks == nullptr || (blocks->type != "U8" && !blocks->problem)) return false;
  layer.format = "gpt-oss MXFP4";
  if (blocks->shape.size() < 3 || blocks->shape.back() != 16) {
    fail(NYBBLE_BAD_FILE, "tensor '{}' is {}; it must be U8 [..., N, K / 32, 16]", blocks->name,
         blocks->type_and_shape());
  }
  Shape shape(blocks->shape.begin(), blocks->shape.end() - 1);
  shape.back() *= mxfp4.group_size;
  layer.set_shape(shape);
  module.allow_only({"blocks", "scales"});
  set_fp4_reader(mxfp4, {*blocks, module.get("scales")}, layer);
  return true;
}

}  // namespace nybble::impl::formats
