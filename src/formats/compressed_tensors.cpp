// compressed-tensors. Its integer layout has w = weight_scale * (weight_packed - weight_zero_point), with codes packed
// along K and zero points along N, both plus 8, or 128 with 8 bits. Its others are MXFP4, and NVFP4 with a global scale
// that divides.
#include <algorithm>
#include <cstring>

#include "formats/fp4.hpp"
#include "formats/group_size.hpp"

namespace nybble::impl::formats {
namespace {

// A sign, and three bits of quarters.
constexpr Table mxint4_table{0, 0.25, 0.5, 0.75, 1, 1.25, 1.5, 1.75, -0.0, -0.25, -0.5, -0.75, -1, -1.25, -1.5, -1.75};

// AutoRound has these tensors too, and its MXINT4 differs from MXFP4 only in the levels.
void recognize_fp4(const Module& module, const Writer& writer, const Tensor& codes, Layer& layer) {
  const Tensor& subscales = module.get("weight_scale");
  layer.set_shape(unpacked_shape(codes, 2));
  const std::string levels = meaning_of(writer.codes_in_bytes, module, {meaning::e2m1, meaning::mxint4}, layer);
  const bool is_nvfp4 = subscales.type == "F8_E4M3";
  Format kind = is_nvfp4 ? nvfp4 : mxfp4;
  kind.scales_divide = true;
  if (levels == meaning::mxint4) {
    layer.format = "AutoRound MXINT4";
    kind.table = mxint4_table;
  } else {
    layer.format += is_nvfp4 ? " NVFP4" : " MXFP4";
  }
  module.allow_only({"weight_packed", "weight_scale", "weight_global_scale", "weight_shape"});
  const char* global = "weight_global_scale";
  set_fp4_reader(kind, {codes, subscales, is_nvfp4 ? &module.get(global) : module.find(global)}, layer);
}

// Only weight_shape tells how many codes a word holds.
int64_t inputs_of(const Tensor& shape, int64_t rows) {
  if ((shape.type != "I64" && shape.type != "I32") || shape.elements() < 2) {
    fail(NYBBLE_BAD_FILE, "tensor '{}' is {}; it must list the layer's dimensions", shape.name, shape.type_and_shape());
  }
  const auto from_end = [&](int64_t place) -> int64_t {
    const auto index = static_cast<int64_t>(shape.elements()) - place;
    return shape.type == "I64" ? load_unaligned<int64_t>(shape.contents().data(), index)
                               : load_unaligned<int32_t>(shape.contents().data(), index);
  };
  if (from_end(2) != rows)
    fail(NYBBLE_BAD_FILE, "tensor '{}' gives {} rows, and weight_packed has {}", shape.name, from_end(2), rows);
  return from_end(1);
}

int bits_of(const Tensor& codes, Layer& layer, const Writer& writer) {
  for (const int64_t bits : {4, 8, 2, 3, 5, 6, 7, 1}) {
    // Older writers leave the top bits of a word unused where the width does not divide it.
    const int64_t words = codes.shape.back();
    if (words != ceil_div<int64_t>(layer.k() * bits, 32) && words != ceil_div(layer.k(), 32 / bits)) continue;
    if (bits == 4) return 4;
    // Four codes of 7 bits then look like four of 8.
    const int64_t width = bits == 8 && writer.code_bits.contains(7) ? 7 : bits;
    layer.format += fmt::format(" {}-bit", width);
    if (width == 8) return 8;
    fail(NYBBLE_UNSUPPORTED, "it is {}-bit compressed-tensors", width);
  }
  fail(NYBBLE_BAD_FILE, "tensor '{}' is {}, which does not hold rows of {} codes", codes.name, codes.type_and_shape(),
       layer.k());
}

struct IntegerLayer {
  QuantizedMatrix operator()(int64_t expert, const Threads& threads) const {
    QuantizedMatrix matrix(format);
    copy_rows(codes->slab(expert, experts), 4 * codes->shape.back(), format.n, matrix.codes, threads);
    const int64_t scale_bytes = format.shape_of(scale_plane).row_bytes();
    const uint8_t* expert_scales = scales->slab(expert, experts);
    threads.for_each(format.n, 8 * format.groups, [&](int64_t row) {
      std::memcpy(matrix.plane_row(scale_plane, row), expert_scales + row / block_rows * scale_bytes, scale_bytes);
      if (zeros != nullptr) read_zeros(zeros->slab(expert, experts), row, matrix.zero_row(row));
    });
    if (group_index != nullptr) read_group_index(*group_index, matrix, expert);
    return matrix;
  }

  void read_zeros(const uint8_t* from, int64_t row, uint8_t* to) const {
    const bool packed = zeros->type == "I32";
    const int bits = format.code_bits;
    const int in_word = 32 / bits;
    for (int64_t group = 0; group < format.groups; ++group) {
      const int zero = packed ? get_code(from, in_word * (row / in_word * format.groups + group) + row % in_word, bits)
                              : static_cast<int8_t>(from[row / block_rows * format.groups + group]) + format.middle();
      if (zero < 0 || zero >= 1 << bits)
        fail(NYBBLE_BAD_FILE, "it has a zero point of {}; it must be from -8 to 7", zero - 8);
      set_code(to, group, bits, zero);
    }
  }

  Format format;
  int64_t experts;
  int64_t block_rows;
  const Tensor* codes;
  const Tensor* scales;
  const Tensor* zeros;
  const Tensor* group_index;
};

const Tensor* find_zeros(const Module& module, const Writer& writer, const Tensor& scales, const Layer& layer,
                         int bits) {
  const Tensor* zeros = module.find("weight_zero_point");
  if (zeros == nullptr && !writer.always_has_zeros) return nullptr;
  if (zeros != nullptr && zeros->type == "I8") return &module.get("weight_zero_point", "I8", scales.shape);
  Shape shape = layer.with_columns(scales.shape.size() < 2 ? 1 : scales.shape.back());
  shape[shape.size() - 2] = ceil_div<int64_t>(layer.n(), 32 / bits);
  return &module.get("weight_zero_point", "I32", shape);
}

// Where the groups are in order, the library fills it with -1 or leaves it out, whatever the config's actorder.
const Tensor* find_group_index(const Module& module, const Layer& layer) {
  if (module.find("weight_g_idx") == nullptr) return nullptr;
  const bool for_each_expert = layer.shape.size() == 3 && module.get("weight_g_idx").shape.size() == 2;
  const Tensor& index =
      module.get("weight_g_idx", "I32", for_each_expert ? Shape{layer.experts(), layer.k()} : Shape{layer.k()});
  return load_unaligned<int32_t>(index.contents().data()) != -1 ? &index : nullptr;
}

void recognize_integers(const Module& module, const Writer& writer, const Tensor& codes, Layer& layer) {
  module.allow_only({"weight_packed", "weight_scale", "weight_shape", "weight_zero_point", "weight_g_idx"});
  Layer words;
  words.set_shape(codes.shape);
  const Shape shape = words.with_columns(inputs_of(module.get("weight_shape"), words.n()));
  layer.set_shape(shape);
  const int bits = bits_of(codes, layer, writer);

  const Tensor& scales = module.get("weight_scale");
  const bool one_scale = scales.elements() == 1 && layer.experts() == 1;
  const size_t rank = shape.size();
  if (!scales.float_type() || scales.elements() == 0 ||
      !(one_scale || (scales.shape.size() == rank && (rank == 2 || scales.shape[0] == shape[0])))) {
    fail(NYBBLE_BAD_FILE, "tensor '{}' is {}; it must have a float for each group", scales.name,
         scales.type_and_shape());
  }
  const int64_t groups = one_scale ? 1 : scales.shape.back();
  const Tensor* group_index = find_group_index(module, layer);
  const Tensor* zeros = find_zeros(module, writer, scales, layer, bits);
  const Format format = layer.complete({.group_size = group_size_of(layer.k(), groups, group_index != nullptr, writer),
                                        .scale_type = scales.float_type().value(),
                                        .has_zeros = zeros != nullptr,
                                        .code_bits = bits},
                                       groups);
  const int64_t block_rows = rows_per_block(layer.n(), one_scale ? 1 : scales.shape[rank - 2], writer);
  layer.read = IntegerLayer{format, layer.experts(), block_rows, &codes, &scales, zeros, group_index};
}

}  // namespace

bool recognize_compressed_tensors(const Module& module, const Writer& writer, Layer& layer) {
  const Tensor* codes = module.find("weight_packed");
  if (codes == nullptr) return false;
  layer.format = "compressed-tensors";
  if (codes->type == "U8") {
    recognize_fp4(module, writer, *codes, layer);
  } else {
    recognize_integers(module, writer, module.get("weight_packed", "I32", codes->shape), layer);
  }
  return true;
}

}  // namespace nybble::impl::formats
