// AWQ's "gemm" layout: w[n, k] = scales[k / g, n] * (qweight[k, n] - qzeros[k / g, n]). Codes and zeros are packed
// along N, eight to a word, with the even outputs in its low half.
#include "formats/group_size.hpp"
#include "formats/packing.hpp"
#include "formats/transpose.hpp"

namespace nybble::impl::formats {
namespace {

QuantizedMatrix read(const Module& module, const Format& format, const Threads& threads) {
  using enum NibbleOrder;
  QuantizedMatrix matrix(format);
  transpose_nibbles(module.get("qweight").data, format.k, format.n, evens_then_odds, matrix.codes, threads);
  transpose_nibbles(module.get("qzeros").data, format.groups, format.n, evens_then_odds, matrix.zeros, threads);
  transpose_elements(module.get("scales"), matrix.planes[scale_plane], threads);
  return matrix;
}

// Which of AWQ's layouts these tensors are in, if any. GPTQ has the same names, but as many columns as its scales.
std::optional<std::string> layout_of(const Tensor& qweight, const Tensor& scales, const Config& config) {
  auto labelled = config.text({"version", "format"});
  const bool packed_along_n = qweight.shape[1] < scales.shape[1] && scales.shape[0] < qweight.shape[0];
  if (config.text({"quant_method", "method"}) == "awq" && labelled.value_or("gemm") != "gemm") return labelled;
  if (qweight.type == "I16" && qweight.shape[0] * 4 == scales.shape[1]) return "gemv_fast";
  if (qweight.shape[1] > scales.shape[1] && qweight.shape[0] == scales.shape[0]) return "gemv";
  return packed_along_n ? std::optional("gemm") : std::nullopt;
}

}  // namespace

bool recognize_awq(const Module& module, const Config& config, Layer& layer) {
  const Tensor* qweight = module.find("qweight");
  const Tensor* scales = module.find("scales");
  if (qweight == nullptr || scales == nullptr || qweight->shape.size() != 2 || scales->shape.size() != 2) return false;
  const auto layout = layout_of(*qweight, *scales, config);
  if (!layout) return false;
  layer.format = "AWQ";
  if (layout != "gemm") {
    layer.format += " " + *layout;
    fail(NYBBLE_UNSUPPORTED, "it is AWQ in the {} layout", *layout);
  }

  const int64_t k = qweight->shape[0];
  const int64_t groups = scales->shape[0];
  const int64_t n = scales->shape[1];
  layer.set_shape({n, k});
  for (const int bits : {2, 3, 8}) {
    if (qweight->shape[1] * 32 != n * bits) continue;
    layer.format = fmt::format("AWQ {}-bit", bits);
    fail(NYBBLE_UNSUPPORTED, "it is {}-bit AWQ", bits);
  }

  module.allow_only({"qweight", "qzeros", "scales"});
  module.get("qweight", "I32", {k, ceil_div<int64_t>(n, 8)});
  module.get("qzeros", "I32", {groups, ceil_div<int64_t>(n, 8)});
  const auto labelled = labelled_group_size(k, groups, config);
  const Format format = layer.complete({.group_size = labelled ? *labelled : even_group_size(k, groups),
                                        .scale_type = module.get_floats("scales", {groups, n}).float_type().value(),
                                        .has_zeros = true});
  layer.read = [=](int64_t /*expert*/, const Threads& threads) { return read(module, format, threads); };
  return true;
}

}  // namespace nybble::impl::formats
