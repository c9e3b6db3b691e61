#include "core/routing.hpp"

#include <algorithm>

#include "core/error.hpp"
#include "core/packed.hpp"

namespace nybble::impl {
namespace {

View results_of(const RoutedProduct& product, int64_t pairs, DType dtype) {
  const int64_t outputs = product.w->descriptor.outputs();
  return {nullptr, dtype, pairs, outputs, round_up<int64_t>(outputs, 8)};
}

size_t bytes_of(const View& results) {
  return round_up<size_t>(results.rows * results.row_stride * size_of(results.dtype), scratch_alignment);
}

int64_t most_tokens(const Device& device, int64_t choices, DType x_type, DType y_type) {
  const bool takes_more = device.takes_more_16_bit_pairs() && size_of(x_type) == 2 && size_of(y_type) == 2;
  return (takes_more ? max_16_bit_pairs / max_pairs : 1) * (max_pairs / choices);
}

}  // namespace

// They are of one size, since a small last one would read the experts again for little.
int64_t micro_batch_tokens(const Device& device, int64_t tokens, int64_t choices, DType x_type, DType y_type) {
  return tokens == 0 ? 0 : ceil_div(tokens, ceil_div(tokens, most_tokens(device, choices, x_type, y_type)));
}

size_t routed_scratch_bytes(std::span<const RoutedProduct> products, int64_t tokens, int64_t choices, DType x_type,
                            DType y_type) {
  const int64_t pairs = std::min(tokens, most_tokens(*products[0].w->device, choices, x_type, y_type)) * choices;
  if (pairs == 0) return 0;
  size_t bytes = scratch_alignment + products[0].w->device->routing_bytes(products, pairs, x_type);
  for (const RoutedProduct& product : products)
    bytes += bytes_of(results_of(product, pairs, &product == &products.back() ? y_type : x_type));
  return bytes;
}

void multiply_routed(const RoutedCall& call, const MatmulOptions& options) {
  const Routes& routes = call.routes;
  const int64_t tokens = routes.ids.rows;
  const int64_t choices = routes.ids.columns;
  const size_t needed = routed_scratch_bytes(call.products, tokens, choices, call.x.dtype, call.epilogue.y.dtype);
  require(options.scratch.bytes >= needed, "the scratch has {} bytes, and this call needs {}; see {}_scratch_bytes",
          options.scratch.bytes, needed, call.products.size() == 1 ? "routed" : "expert_block");

  const Device& device = *call.products[0].w->device;
  device.check_routed(call, options);
  const View scratch = memory_view(options.scratch, device.addressing());
  const int64_t micro_batch = micro_batch_tokens(device, tokens, choices, call.x.dtype, call.epilogue.y.dtype);
  for (int64_t first = 0; first < tokens; first += micro_batch) {
    const int64_t count = std::min(micro_batch, tokens - first);
    size_t used = -scratch.position() % scratch_alignment;
    for (RoutedProduct& product : call.products) {
      View& y = product.epilogue.y;
      y = results_of(product, count * choices,
                     &product == &call.products.back() ? call.epilogue.y.dtype : call.x.dtype);
      y.data = scratch.data + used;
      y.buffer = scratch.buffer;
      used += bytes_of(y);
    }
    MatmulOptions with_the_rest = options;
    with_the_rest.scratch.offset += used;
    with_the_rest.scratch.bytes -= used;

    const int64_t x_rows = call.x.rows / tokens;
    const int64_t y_rows = call.epilogue.y.rows / tokens;
    device.multiply_routed({call.x.slice_rows(first * x_rows, count * x_rows), routes.slice_tokens(first, count),
                            call.products, call.epilogue.slice_rows(first * y_rows, count * y_rows)},
                           with_the_rest);
  }
}

}  // namespace nybble::impl
