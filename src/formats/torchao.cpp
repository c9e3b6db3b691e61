// torchao saves each tensor within a quantized `weight` by itself, as `_weight_qdata`, `_weight_scale` and so on. Only
// the header tells which of its classes they came from.
#include <algorithm>

#include "formats/fp4.hpp"

namespace nybble::impl::formats {
namespace {

constexpr std::string_view qdata_part = "_weight_qdata";
constexpr std::string_view scale_part = "_weight_scale";
constexpr std::string_view zero_part = "_weight_zero_point";

int64_t group_size_in(const LayerRecord& record, const Layer& layer) {
  const Shape& block = record.block;
  if (block.size() != layer.shape.size() || std::ranges::min(block) < 1) {
    fail(NYBBLE_BAD_FILE, "the header gives it no block_size with a positive size for each dimension");
  }
  if (std::count(block.begin(), block.end() - 1, 1) != std::ssize(block) - 1) {
    fail(NYBBLE_UNSUPPORTED, "its scales are shared by several rows");
  }
  return std::min(block.back(), layer.k());
}

// w = scale * qdata + zero_point, with two's complement nibbles along K, and the rest [G, N]. An offset is for unsigned
// codes, and needs an f32 to take up the difference.
void recognize_int4(const Module& module, const LayerRecord& record, const Tensor& codes, Layer& layer) {
  layer.set_shape(unpacked_shape(module.get(qdata_part, codes.type == "U8" ? "U8" : "I8", codes.shape), 2));
  module.allow_only({qdata_part, scale_part, zero_part});
  if (!record.shape.empty() && record.shape != layer.shape) {
    fail(NYBBLE_BAD_FILE, "tensor '{}' is {}, which does not fit the shape in the header", codes.name,
         codes.type_and_shape());
  }
  const Format format =
      layer.complete({.group_size = group_size_in(record, layer), .scale_type = DType::f32, .family = Family::offset});
  Shape shape = layer.with_columns(format.n);
  shape[shape.size() - 2] = format.groups;
  const Tensor& scales = module.get_floats(scale_part, shape);
  const Tensor& zeros = module.get_floats(zero_part, shape);

  layer.read = [=, &codes, &scales, &zeros, experts = layer.experts()](int64_t expert, const Threads& threads) {
    QuantizedMatrix matrix(format);
    const DType scale_type = scales.float_type().value();
    const DType zero_type = zeros.float_type().value();
    threads.for_each(format.n, format.k, [&](int64_t row) {
      const uint8_t* from = codes.slab(expert, experts) + row * format.code_row_bytes();
      std::transform(from, from + format.code_row_bytes(), matrix.code_row(row),
                     [](uint8_t pair) { return static_cast<uint8_t>(pair ^ 0x88); });
      for (int64_t group = 0; group < format.groups; ++group) {
        const int64_t index = (expert * format.groups + group) * format.n + row;
        const float scale = load(scale_type, scales.data, index);
        store_unaligned(matrix.plane_row(scale_plane, row), group, scale);
        store_unaligned(matrix.plane_row(offset_plane, row), group, load(zero_type, zeros.data, index) - 8 * scale);
      }
    });
    return matrix;
  };
}

void pack_signed_bytes(const Tensor& tensor, int64_t first, int64_t count, uint8_t* to) {
  for (int64_t i = 0; i < count; ++i) {
    const int value = tensor.data[first + i] ^ 0x80;  // plus 128
    if (value < 120 || value > 135) {
      fail(NYBBLE_BAD_FILE, "tensor '{}' holds {}; int4 is from -8 to 7", tensor.name, value - 128);
    }
    set_nibble(to, i, value - 120);
  }
}

// w = scale * (qdata - zero_point), with a whole byte for each code, and the rest [N, G].
void recognize_unpacked(const Module& module, const LayerRecord& record, const Tensor& codes, Layer& layer) {
  layer.set_shape(module.get(qdata_part, "I8", codes.shape).shape);
  module.allow_only({qdata_part, scale_part, zero_part});
  if (module.get(zero_part).float_type()) fail(NYBBLE_UNSUPPORTED, "its zero points are floats");
  Format format = layer.complete({.group_size = group_size_in(record, layer), .has_zeros = true});
  const Tensor& scales = module.get_floats(scale_part, layer.with_columns(format.groups));
  const Tensor& zeros = module.get(zero_part, "I8", scales.shape);
  format.scale_type = scales.float_type().value();

  layer.read = [=, &codes, &scales, &zeros, experts = layer.experts()](int64_t expert, const Threads& threads) {
    QuantizedMatrix matrix(format);
    copy_rows(scales.slab(expert, experts), format.shape_of(scale_plane).row_bytes(), format.n,
              matrix.planes[scale_plane], threads);
    threads.for_each(format.n, format.k, [&](int64_t row) {
      const int64_t stored_row = expert * format.n + row;
      pack_signed_bytes(codes, stored_row * format.k, format.k, matrix.code_row(row));
      pack_signed_bytes(zeros, stored_row * format.groups, format.groups, matrix.zero_row(row));
    });
    return matrix;
  };
}

void recognize_floats(const Module& module, const LayerRecord& record, const Format& kind, Layer& layer) {
  constexpr std::string_view global_part = "_weight_per_tensor_scale";
  const Tensor& codes = module.get(qdata_part, "U8", module.get(qdata_part).shape);
  layer.set_shape(unpacked_shape(codes, 2));
  module.allow_only({qdata_part, scale_part, global_part, "_weight_act_per_tensor_scale"});
  if (record.block != Shape{kind.group_size}) {
    fail(NYBBLE_UNSUPPORTED, "it is torchao's {} with a block_size other than {}", record.format, kind.group_size);
  }
  set_fp4_reader(kind,
                 {.codes = codes,
                  .subscales = module.get(scale_part),
                  .global_scale = module.find(global_part),
                  .tiled_subscales = record.tiled_scales},
                 layer);
}

}  // namespace

bool recognize_torchao(const Module& module, const Writer& writer, Layer& layer) {
  const Tensor* codes = module.find(qdata_part);
  if (codes == nullptr) return false;
  layer.format = "torchao";
  const auto found = writer.torchao.find(module.stem);
  if (found == writer.torchao.end() || found->second.format.empty()) {
    fail(NYBBLE_BAD_FILE, "the header lacks the metadata in which torchao gives its class");
  }
  const LayerRecord& record = found->second;
  const std::string& format = record.format;
  layer.format = fmt::format("torchao {}", format.substr(0, format.find(' ')));
  if (format == "Int4Tensor") {
    recognize_int4(module, record, *codes, layer);
  } else if (format == "IntxUnpackedToInt8Tensor of int4") {
    recognize_unpacked(module, record, *codes, layer);
  } else if (format == "NVFP4Tensor" || format == "MXTensor of float4_e2m1fn_x2") {
    recognize_floats(module, record, format == "NVFP4Tensor" ? nvfp4 : mxfp4, layer);
  } else {
    const bool for_a_device = format == "Int4TilePackedTo4dTensor" || format == "Int4PlainInt32Tensor";
    fail(NYBBLE_UNSUPPORTED, "it is torchao's {}{}", format,
         for_a_device ? ", whose layout depends on the kind of device that packed it" : "");
  }
  return true;
}

}  // namespace nybble::impl::formats
