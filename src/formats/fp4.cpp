#include "formats/fp4.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>

namespace nybble::impl::formats {
namespace {

constexpr int64_t tile_rows = 128;
constexpr int64_t tile_groups = 4;

// A tile is 32 lines of 16 bytes. Line i has the four subscales of rows i, i + 32, i + 64 and i + 96.
int64_t place_in_tiles(int64_t row, int64_t group, int64_t groups) {
  const int64_t tile = row / tile_rows * ceil_div(groups, tile_groups) + group / tile_groups;
  return tile * tile_rows * tile_groups + row % 32 * 16 + row % tile_rows / 32 * tile_groups + group % tile_groups;
}

void require_tiles(const Tensor& subscales, const Layer& layer, int64_t groups) {
  if (layer.experts() != 1) fail(NYBBLE_UNSUPPORTED, "it is a stack of experts with its scales in tiles");
  const int64_t rows = round_up(layer.n(), tile_rows);
  const int64_t columns = round_up(groups, tile_groups);
  if (static_cast<int64_t>(subscales.elements()) == rows * columns) return;
  fail(NYBBLE_BAD_FILE, "tensor '{}' is {}; it must have {} x {} scales, in tiles", subscales.name,
       subscales.type_and_shape(), rows, columns);
}

// Scales for groups of another size are no damage: writers have many variants.
void require_rows(const Tensor& subscales, const Format& kind, const Layer& layer, int64_t groups) {
  if (subscales.shape == layer.with_columns(groups)) return;
  const int64_t found = subscales.shape.empty() ? 0 : subscales.shape.back();
  if (found == 0 || subscales.shape != layer.with_columns(found) || layer.k() % found != 0) {
    fail(NYBBLE_BAD_FILE, "tensor '{}' is {}; it must be [{}]", subscales.name, subscales.type_and_shape(),
         fmt::join(layer.with_columns(groups), ", "));
  }
  const int64_t size = layer.k() / found;
  const char* variant = kind.subscale == Subscale::e4m3 ? ""
                        : size == 16                    ? ", as NVFP4 with E5M3 scales has"
                        : size == 48                    ? ", as MXFP6 has"
                                                        : "";
  fail(NYBBLE_UNSUPPORTED, "it has a {} scale for every {} bytes of codes{}", subscales.type, size / 2, variant);
}

void require_subscales(const Fp4Tensors& tensors, const Format& kind, const Layer& layer) {
  const Tensor& subscales = tensors.subscales;
  if (subscales.type != (kind.subscale == Subscale::e4m3 ? "F8_E4M3" : "F8_E8M0") && subscales.type != "U8") {
    fail(NYBBLE_UNSUPPORTED, "its 4-bit codes have {} scales", subscales.type);
  }
  const int64_t groups = ceil_div(layer.k(), kind.group_size);
  tensors.tiled_subscales ? require_tiles(subscales, layer, groups) : require_rows(subscales, kind, layer, groups);
}

}  // namespace

GlobalScale::GlobalScale(const Tensor* tensor, const Layer& layer, float divisor) : tensor_(tensor), divisor_(divisor) {
  if (tensor == nullptr) return;
  const auto count = static_cast<int64_t>(tensor->elements());
  if (!tensor->float_type() || (count != 1 && count != layer.experts())) {
    fail(NYBBLE_BAD_FILE, "tensor '{}' is {}; it must hold one float, or one for each expert", tensor->name,
         tensor->type_and_shape());
  }
}

void GlobalScale::fill(int64_t expert, QuantizedMatrix& matrix) const {
  const float scale =
      tensor_ == nullptr
          ? 1
          : load(tensor_->float_type().value(), tensor_->data, tensor_->elements() == 1 ? 0 : expert) / divisor_;
  for (int64_t row = 0; row < matrix.format.n; ++row) store_unaligned(matrix.plane_row(scale_plane, row), 0, scale);
}

bool fills_whole_tiles(const Tensor& subscales) {
  return subscales.shape.size() == 2 && subscales.shape[0] % tile_rows == 0 && subscales.shape[1] % tile_groups == 0;
}

void set_fp4_reader(const Format& kind, const Fp4Tensors& tensors, Layer& layer) {
  require_subscales(tensors, kind, layer);
  const GlobalScale global(tensors.global_scale, layer, tensors.global_divisor);
  const int64_t experts = layer.experts();
  const int64_t stored_row_bytes = layer.k() * kind.code_bits / 8;
  const int64_t stored_groups = ceil_div(layer.k(), kind.group_size);
  if (!tensors.true_shape.empty()) layer.set_shape(tensors.true_shape);
  const Format format = layer.complete(kind);

  layer.read = [=](int64_t expert, const Threads& threads) {
    QuantizedMatrix matrix(format);
    const uint8_t* codes = tensors.codes.slab(expert, experts);
    const uint8_t* subscales = tensors.subscales.slab(expert, experts);
    threads.for_each(format.n, format.code_row_bytes(), [&](int64_t row) {
      const std::span row_codes(codes + row * stored_row_bytes, format.code_row_bytes());
      if (tensors.high_nibble_first) {
        copy_swapping_nibbles(row_codes, matrix.code_row(row));
      } else {
        std::ranges::copy(row_codes, matrix.code_row(row));
      }
      uint8_t* to = matrix.plane_row(subscale_plane, row);
      if (tensors.tiled_subscales) {
        for (int64_t i = 0; i < format.groups; ++i) to[i] = subscales[place_in_tiles(row, i, stored_groups)];
      } else {
        std::memcpy(to, subscales + row * stored_groups, format.groups);
      }
    });
    global.fill(expert, matrix);
    return matrix;
  };
}

}  // namespace nybble::impl::formats
