// GPTQ: w[n, k] = scales[j, n] * (qweight[k, n] - qzeros[j, n]), with j = g_idx[k], or k / g if there is none.
// Codes are packed along K and zeros along N, eight nibbles or four bytes to a word. Version 1 stores each zero point
// less one.
#include <algorithm>
#include <cstring>

#include "core/transpose.hpp"
#include "formats/group_size.hpp"
#include "formats/packing.hpp"
#include "formats/transpose.hpp"

namespace nybble::impl::formats {
namespace {

// Words in which every code is the same.
struct Repeated {
  explicit Repeated(int bits) : ones(UINT32_MAX / ((1U << bits) - 1)), middles(ones << (bits - 1)) {}

  uint32_t ones;
  uint32_t middles;
};

struct Zeros {
  std::vector<uint32_t> words;  // the true zero points, or none if all are the middle code
  const char* warning = nullptr;
};

// A zero point of 0 is stored as all ones. GPTQModel then borrows from the code above, and AutoGPTQ overwrites all
// those above with ones, which its reader takes for 0 too.
void undo_v1(Zeros& zeros, const GptqLabel& label, int bits) {
  const auto [ones, middles] = Repeated(bits);
  uint32_t wrapped = 0;
  for (uint32_t& word : zeros.words) {
    wrapped |= ((word & ~middles) + ones) & word & middles;
    word = label.borrows ? word + ones : ((word & ~middles) + ones) ^ (word & middles);
  }
  if ((wrapped & middles >> bits) == 0) return;
  zeros.warning = label.borrows
                      ? "zero points of 0 have wrapped around in its GPTQ v1 qzeros; they are read as "
                        "GPTQModel wrote them, which other readers may not do"
                      : "zero points of 0 have wrapped around in its GPTQ v1 qzeros; they are read as "
                        "AutoGPTQ reads them, but its writer loses their neighbours, so some weights may be wrong";
}

Zeros read_zeros(const Tensor& qzeros, const GptqLabel& label, int bits) {
  using enum GptqLabel::Version;
  const auto [ones, middles] = Repeated(bits);
  Zeros zeros{std::vector<uint32_t>(qzeros.elements())};
  std::memcpy(zeros.words.data(), qzeros.data, qzeros.bytes);
  const auto all_are = [&](uint32_t word) { return std::ranges::count(zeros.words, word) == std::ssize(zeros.words); };

  // A symmetric layer shows its version, and some are published under the wrong label.
  if (label.symmetric && all_are(middles)) {
    return {{},
            label.version == v1
                ? "it is labelled GPTQ v1, but has the zero points of a symmetric v2 layer; it is read as v2"
                : nullptr};
  }
  if (label.symmetric && all_are(middles - ones)) {
    return {{},
            label.version == v2
                ? "it is labelled GPTQ v2, but has the zero points of a symmetric v1 layer; it is read as v1"
                : nullptr};
  }
  if (label.version == unknown) {
    fail(NYBBLE_BAD_FILE,
         "its zero points differ by one between GPTQ v1 and v2, and no config of GPTQ's says which it is; put the "
         "model's config beside it or, if that does not say, a quantize_config.json whose quant_method "
         "is \"gptq\" and whose checkpoint_format is \"gptq\" or \"gptq_v2\"");
  }
  if (label.version == v1) undo_v1(zeros, label, bits);
  if (all_are(middles)) zeros.words.clear();
  if (label.always_symmetric && !zeros.words.empty() && zeros.warning == nullptr) {
    zeros.warning =
        "the config says that it is symmetric, but its zero points are not all the middle code; they are read as the "
        "config's GPTQ "
        "version has them";
  }
  return zeros;
}

QuantizedMatrix read(const Module& module, Format format, const GptqLabel& label, const Threads& threads) {
  const std::vector<uint32_t> zeros = read_zeros(module.get("qzeros"), label, format.code_bits).words;
  format.has_zeros = !zeros.empty();
  QuantizedMatrix matrix(format);
  transpose_elements(module.get("qweight"), matrix.codes, threads);
  transpose_elements(module.get("scales"), matrix.planes[scale_plane], threads);
  if (format.has_zeros && format.is_wide()) {
    transpose<uint8_t>(zeros.data(), round_up<int64_t>(format.n, 4), format.groups, format.n, matrix.zeros.data(),
                       format.groups);
  } else if (format.has_zeros) {
    transpose_nibbles(zeros.data(), format.groups, format.n, NibbleOrder::ascending, matrix.zeros, threads);
  }
  if (const Tensor* g_idx = module.find("g_idx")) read_group_index(*g_idx, matrix);
  return matrix;
}

// Zero points are packed like codes, so their width gives the bits even where the config speaks of other layers.
int bits_of(const Tensor& qzeros, int64_t n, Layer& layer) {
  for (const int bits : {2, 3, 5, 6, 7, 8}) {
    if (qzeros.shape.size() != 2 || qzeros.shape[1] * 32 != n * bits) continue;
    layer.format = fmt::format("GPTQ {}-bit", bits);
    layer.shape = {n, layer.shape[1] * 4 / bits};
    if (bits != 8) fail(NYBBLE_UNSUPPORTED, "it is {}-bit GPTQ", bits);
    return 8;
  }
  return 4;
}

// Only the length of g_idx tells whether the last word, or the last group, is filled up with inputs that do not exist.
bool is_padded(int64_t k, int64_t stored_k, int bits, const Writer& writer) {
  const auto pads = [&](int64_t size) { return size > 0 && size <= stored_k && round_up(k, size) == stored_k; };
  return pads(32 / bits) || std::ranges::any_of(writer.group_sizes.of_modules, pads);
}

}  // namespace

bool recognize_gptq(const Module& module, const Writer& writer, Layer& layer) {
  const Tensor* qweight = module.find("qweight");
  const Tensor* scales = module.find("scales");
  if (qweight == nullptr || scales == nullptr || qweight->shape.size() != 2 || scales->shape.size() != 2 ||
      qweight->shape[1] != scales->shape[1]) {
    return false;
  }
  layer.format = "GPTQ";
  const GptqLabel& label = writer.gptq;
  if (!label.other_layout.empty()) fail(NYBBLE_UNSUPPORTED, "it is GPTQ in the {} layout", label.other_layout);
  if (qweight->type != "I32") fail(NYBBLE_UNSUPPORTED, "it is GPTQ packed into {} and not I32", qweight->type);

  const int64_t groups = scales->shape[0];
  const int64_t n = scales->shape[1];
  int64_t k = qweight->shape[0] * 8;
  layer.set_shape({n, k});
  const int bits = bits_of(module.get("qzeros"), n, layer);
  k = layer.k();
  meaning_of(writer.codes_in_words, module, {meaning::uint4}, layer);
  module.allow_only({"qweight", "qzeros", "scales", "g_idx"});
  const Tensor& qzeros = module.get("qzeros", "I32", {groups, ceil_div<int64_t>(n, 32 / bits)});

  const Tensor* g_idx = module.find("g_idx");
  if (g_idx != nullptr) {
    if (g_idx->shape.size() == 1 && is_padded(g_idx->shape[0], k, bits, writer)) k = layer.shape[1] = g_idx->shape[0];
    module.get("g_idx", "I32", {k});
  } else if (groups > 1 && label.needs_index) {
    fail(NYBBLE_BAD_FILE, "its g_idx tensor is missing, though the config's desc_act says that groups are scattered");
  }

  const Format format = layer.complete({.group_size = group_size_of(k, groups, g_idx != nullptr, writer),
                                        .scale_type = module.get_floats("scales", {groups, n}).float_type().value(),
                                        .code_bits = bits},
                                       groups);
  layer.read = [=](int64_t /*expert*/, const Threads& threads) { return read(module, format, label, threads); };
  layer.warning = [&qzeros, label, bits] { return read_zeros(qzeros, label, bits).warning; };
  return true;
}

}  // namespace nybble::impl::formats
