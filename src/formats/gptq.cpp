// GPTQ: w[n, k] = scales[j, n] * (qweight[k, n] - qzeros[j, n]), with j = g_idx[k], or k / g if there is none.
// Codes are packed along K and zeros along N, eight to a word. Version 1 stores each zero point less one.
#include <algorithm>
#include <bit>
#include <cstring>

#include "formats/packing.hpp"
#include "formats/transpose.hpp"

namespace nybble::impl::formats {
namespace {

constexpr uint32_t ones = 0x11111111;
constexpr uint32_t eights = 8 * ones;

// What the config says of the stored zero points.
struct ZeroLabel {
  enum class Version { unknown, v1, v2 } version = Version::unknown;
  bool symmetric = true;
  bool borrows = false;  // the writer subtracted its ones from whole words
};

// GPTQModel has done so since 0.9, and signs its files as "gptqmodel:1.2.3".
bool writer_borrows(const Config& config) {
  return std::ranges::any_of(config.list("meta.quantizer"), [](std::string_view writer) {
    return writer.starts_with("gptqmodel:") &&
           (!writer.starts_with("gptqmodel:0.") || writer.starts_with("gptqmodel:0.9"));
  });
}

ZeroLabel zero_label(const Config& config) {
  ZeroLabel label{.symmetric = config.flag({"sym"}).value_or(true), .borrows = writer_borrows(config)};
  if (config.empty() || config.text({"quant_method", "method"}).value_or("gptq") != "gptq") return label;
  const std::string format = config.flag({"is_marlin_format"}).value_or(false)
                                 ? "marlin"
                                 : config.text({"checkpoint_format", "format"}).value_or("gptq");
  if (format != "gptq" && format != "gptq_v2") fail(NYBBLE_UNSUPPORTED, "it is GPTQ in the {} layout", format);
  label.version = format == "gptq" ? ZeroLabel::Version::v1 : ZeroLabel::Version::v2;
  return label;
}

// A zero point of 0 is stored as 15, and writers differ in what that does to the nibbles above it: one borrows from
// them, one leaves them, and one overwrites them. So a 15 below the top can be undone only if the writer is known.
uint32_t undo_v1(uint32_t word, const ZeroLabel& label) {
  const bool wrapped_below_top = (word & word >> 1 & word >> 2 & word >> 3 & ones >> 4) != 0;
  if (wrapped_below_top && !label.borrows) {
    fail(NYBBLE_BAD_FILE,
         "a zero point of 0 has wrapped around in its GPTQ v1 qzeros (word {:#010x}), and the config names no writer "
         "that kept the neighbouring ones; GPTQModel from 0.9 on does, and so does the gptq_v2 format",
         word);
  }
  return word + ones;
}

// The true zero points as words, or none if all are 8.
std::vector<uint32_t> read_zero_words(const Tensor& qzeros, const ZeroLabel& label) {
  std::vector<uint32_t> words(qzeros.elements());
  std::memcpy(words.data(), qzeros.data, qzeros.bytes);
  const auto all_are = [&words](uint32_t word) { return std::ranges::count(words, word) == std::ssize(words); };

  // A symmetric layer shows its version, and some are published under the wrong label.
  if (label.symmetric && (all_are(eights) || all_are(eights - ones))) return {};
  if (label.version == ZeroLabel::Version::unknown) {
    fail(NYBBLE_BAD_FILE,
         "its zero points differ by one between GPTQ v1 and v2, and no config says which it is; put the model's config "
         "beside it, or a quantize_config.json whose checkpoint_format is \"gptq\" or \"gptq_v2\"");
  }
  if (label.version == ZeroLabel::Version::v1) {
    for (uint32_t& word : words) word = undo_v1(word, label);
  }
  if (all_are(eights)) words.clear();
  return words;
}

QuantizedMatrix read(const Module& module, Format format, const ZeroLabel& label, const Threads& threads) {
  const std::vector<uint32_t> zeros = read_zero_words(module.get("qzeros"), label);
  format.has_zeros = !zeros.empty();
  QuantizedMatrix matrix(format);
  transpose_elements(module.get("qweight"), matrix.codes, threads);
  transpose_elements(module.get("scales"), matrix.scales, threads);
  if (format.has_zeros) {
    transpose_nibbles(zeros.data(), format.groups, format.n, {0, 1, 2, 3, 4, 5, 6, 7}, matrix.zeros, threads);
  }
  if (const Tensor* g_idx = module.find("g_idx")) {
    matrix.group_index.resize(format.k);
    std::memcpy(matrix.group_index.data(), g_idx->data, g_idx->bytes);
    if (format.groups > 1 && std::ranges::count(matrix.group_index, 0) == format.k) {
      fail(NYBBLE_BAD_FILE, "its g_idx is all zeros, but its scales have {} groups", format.groups);
    }
  }
  matrix.normalize();
  return matrix;
}

// The last group may be short, so shapes alone can leave two readings: 192 inputs make two groups of 96 or of 128.
// With a g_idx the size is only for show.
int64_t group_size_of(int64_t k, int64_t groups, bool has_index, const Config& config) {
  if (groups < 1 || groups > k) fail(NYBBLE_BAD_FILE, "it has {} groups for {} inputs", groups, k);
  if (groups == 1) return k;
  if (const auto labelled = labelled_group_size(k, groups, config)) return *labelled;
  const int64_t even = ceil_div(k, groups);
  const auto power_of_two = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(even)));
  const bool even_fits = k % groups == 0 && even % group_granule == 0;
  const bool power_fits = ceil_div(k, power_of_two) == groups;
  if (even == power_of_two || (power_fits && (has_index || !even_fits))) return power_of_two;
  if (even_fits && !power_fits) return even;
  if (has_index) return round_up(even, group_granule);
  fail(NYBBLE_BAD_FILE, "its shapes leave open how {} inputs make {} groups; it needs a config with its group_size", k,
       groups);
}

// Zero points are packed like codes, so their width gives the bits even where the config speaks of other layers.
void require_4_bits(const Tensor& qzeros, int64_t n, Layer& layer) {
  for (const int bits : {2, 3, 8}) {
    if (qzeros.shape.size() != 2 || qzeros.shape[1] * 32 != n * bits) continue;
    layer.format = fmt::format("GPTQ {}-bit", bits);
    layer.shape = {n, layer.shape[1] * 4 / bits};
    fail(NYBBLE_UNSUPPORTED, "it is {}-bit GPTQ", bits);
  }
}

}  // namespace

bool recognize_gptq(const Module& module, const Config& config, Layer& layer) {
  const Tensor* qweight = module.find("qweight");
  const Tensor* scales = module.find("scales");
  if (qweight == nullptr || scales == nullptr || qweight->shape.size() != 2 || scales->shape.size() != 2 ||
      qweight->shape[1] != scales->shape[1]) {
    return false;
  }
  layer.format = "GPTQ";
  const ZeroLabel label = zero_label(config);
  if (qweight->type != "I32") fail(NYBBLE_UNSUPPORTED, "it is GPTQ packed into {} and not I32", qweight->type);

  const int64_t groups = scales->shape[0];
  const int64_t n = scales->shape[1];
  int64_t k = qweight->shape[0] * 8;
  layer.shape = {n, k};
  require_4_bits(module.get("qzeros"), n, layer);
  module.allow_only({"qweight", "qzeros", "scales", "g_idx"});
  module.get("qzeros", "I32", {groups, ceil_div<int64_t>(n, 8)});

  const Tensor* g_idx = module.find("g_idx");
  if (g_idx != nullptr) {
    // Only its length tells whether the last words are full.
    if (g_idx->shape.size() == 1 && round_up<int64_t>(g_idx->shape[0], 8) == k) k = layer.shape[1] = g_idx->shape[0];
    module.get("g_idx", "I32", {k});
  } else if (groups > 1 && config.flag({"desc_act"}) == true && config.flag({"static_groups"}) != true) {
    fail(NYBBLE_BAD_FILE, "its g_idx tensor is missing, though the config's desc_act says that groups are scattered");
  }

  layer.group_size = checked_group_size(k, group_size_of(k, groups, g_idx != nullptr, config));
  const Format format{.n = n,
                      .k = k,
                      .group_size = layer.group_size,
                      .groups = groups,
                      .scale_type = module.get_floats("scales", {groups, n}).float_type().value()};
  layer.read = [module, format, label](const Threads& threads) { return read(module, format, label, threads); };
  return true;
}

}  // namespace nybble::impl::formats
