// AWQ's "gemm" layout: w[n, k] = scales[k / g, n] * (qweight[k, n] - qzeros[k / g, n]). Codes and zeros are packed
// along N, eight to a word, with the even outputs in its low half. Quark has it under these names and under its own,
// and may make the nibbles ascend, or the codes and zeros two's complement.
#include <algorithm>
#include <utility>

#include "formats/group_size.hpp"
#include "formats/packing.hpp"
#include "formats/transpose.hpp"

namespace nybble::impl::formats {
namespace {

struct AwqParts {
  std::string_view codes;
  std::string_view zeros;
  std::string_view scales;
};

struct Signedness {
  bool is_signed = false;
  bool has_zeros = true;
  const char* warning = nullptr;
};

// A group's zero point lies mid-range. Unsigned ones therefore gather around 8, and signed ones around the wrap to 0.
bool gather_at_the_wrap(const Tensor& zeros) {
  int64_t near_middle = 0;
  int64_t near_wrap = 0;
  for (int64_t i = 0; i < static_cast<int64_t>(2 * zeros.bytes); ++i) {
    const int distance = std::abs(get_nibble(zeros.data, i) - 8);
    near_middle += distance < 4 ? 1 : 0;
    near_wrap += distance > 4 ? 1 : 0;
  }
  return near_wrap > 2 * near_middle;
}

// AWQ's config has no word for the sign. A symmetric layer shows it: its zero points are 0 if signed, and otherwise 8.
Signedness signedness_of(const Tensor& zeros, bool labelled_signed, const AwqLabel& label) {
  const bool all_zero = zeros.contents().find_first_not_of('\0') == std::string_view::npos;
  if (labelled_signed) return {true, !all_zero};
  if (label.symmetric && all_zero) {
    return {true, false,
            label.order ? nullptr
                        : "it is symmetric, but its zero points are 0 and not 8; its codes are read as two's "
                          "complement, as Quark writes them"};
  }
  if (label.may_be_signed && gather_at_the_wrap(zeros)) {
    fail(NYBBLE_UNSUPPORTED,
         "its zero points look like those of Quark's asymmetric int4, which an AWQ config cannot tell from uint4; "
         "export it in Quark's own format");
  }
  return {};
}

void recognize_gemm(const Module& module, const Writer& writer, const AwqParts& parts, Layer& layer) {
  const Tensor& codes = module.get(parts.codes);
  const Tensor& scales = module.get(parts.scales);
  const int64_t k = codes.shape[0];
  const int64_t groups = scales.shape[0];
  const int64_t n = scales.shape[1];
  layer.set_shape({n, k});
  for (const int bits : {2, 3, 5, 6, 7, 8}) {
    if (codes.shape[1] * 32 != n * bits) continue;
    const std::string packing = std::exchange(layer.format, fmt::format("{} {}-bit", layer.format, bits));
    fail(NYBBLE_UNSUPPORTED, "it is {}-bit {}", bits, packing);
  }
  const bool labelled_signed =
      meaning_of(writer.codes_in_words, module, {meaning::uint4, meaning::int4}, layer) == meaning::int4;

  module.allow_only({parts.codes, parts.zeros, parts.scales});
  module.get(parts.codes, "I32", {k, ceil_div<int64_t>(n, 8)});
  const Tensor& zeros = module.get(parts.zeros, "I32", {groups, ceil_div<int64_t>(n, 8)});
  const auto labelled = labelled_group_size(k, groups, writer);
  const Format kind = layer.complete({.group_size = labelled ? *labelled : even_group_size(k, groups),
                                      .scale_type = module.get_floats(parts.scales, {groups, n}).float_type().value()});

  const AwqLabel& label = writer.awq;
  layer.warning = [=, &zeros, &label] { return signedness_of(zeros, labelled_signed, label).warning; };
  layer.read = [=, &codes, &zeros, &scales, &label](int64_t /*expert*/, const Threads& threads) {
    const Signedness signedness = signedness_of(zeros, labelled_signed, label);
    Format format = kind;
    format.signed_codes = signedness.is_signed;
    format.has_zeros = signedness.has_zeros;
    const NibbleOrder order = label.order.value_or(NibbleOrder::evens_then_odds);
    QuantizedMatrix matrix(format);
    transpose_nibbles(codes.data, k, n, order, matrix.codes, threads);
    if (format.has_zeros) transpose_nibbles(zeros.data, groups, n, order, matrix.zeros, threads);
    transpose_elements(scales, matrix.planes[scale_plane], threads);
    return matrix;
  };
}

// Which of AWQ's layouts these tensors are in, if any. GPTQ has the same names, but as many columns as its scales.
std::optional<std::string> layout_of(const Tensor& qweight, const Tensor& scales, const AwqLabel& label) {
  const bool packed_along_n = qweight.shape[1] < scales.shape[1] && scales.shape[0] < qweight.shape[0];
  if (!label.other_layout.empty()) return label.other_layout;
  if (qweight.type == "I16" && qweight.shape[0] * 4 == scales.shape[1]) return "gemv_fast";
  if (qweight.shape[1] > scales.shape[1] && qweight.shape[0] == scales.shape[0]) return "gemv";
  return packed_along_n ? std::optional("gemm") : std::nullopt;
}

}  // namespace

bool recognize_awq(const Module& module, const Writer& writer, Layer& layer) {
  const Tensor* qweight = module.find("qweight");
  const Tensor* scales = module.find("scales");
  if (qweight == nullptr || scales == nullptr || qweight->shape.size() != 2 || scales->shape.size() != 2) return false;
  const auto layout = layout_of(*qweight, *scales, writer.awq);
  if (!layout) return false;
  layer.format = "AWQ";
  if (layout != "gemm") {
    layer.format += " " + *layout;
    fail(NYBBLE_UNSUPPORTED, "it is AWQ in the {} layout", *layout);
  }
  recognize_gemm(module, writer, {"qweight", "qzeros", "scales"}, layer);
  return true;
}

bool recognize_quark_integers(const Module& module, const Writer& writer, Layer& layer) {
  const Tensor* weight = module.find("weight");
  const Tensor* scales = module.find("weight_scale");
  if (weight == nullptr || scales == nullptr || weight->type != "I32" || weight->shape.size() != 2) return false;
  layer.format = "Quark";
  if (!writer.awq.order) {
    fail(NYBBLE_UNSUPPORTED, "it has Quark's tensors, but no config gives its export.pack_method");
  }
  // Any scheme but groups has other shapes, and is named here.
  meaning_of(writer.codes_in_words, module, {meaning::uint4, meaning::int4}, layer);
  if (scales->shape.size() != 2) {
    fail(NYBBLE_BAD_FILE, "tensor '{}' is {}; it must have a row for each group", scales->name,
         scales->type_and_shape());
  }
  recognize_gemm(module, writer, {"weight", "weight_zero_point", "weight_scale"}, layer);
  return true;
}

}  // namespace nybble::impl::formats
