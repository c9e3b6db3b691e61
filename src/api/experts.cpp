#include <nybble/unstable.h>

#include <array>

#include "api/boundary.hpp"
#include "core/routing.hpp"

namespace nybble::impl {
namespace {

void require_routable(int64_t tokens, int64_t choices) {
  require(tokens >= 0, "there are {} tokens; the number cannot be negative", tokens);
  require(choices >= 1 && choices <= max_choices, "there are {} choices; there must be from 1 to {}", choices,
          max_choices);
}

Routes read_routes(const nybble_routing& routing, Addressing addressing) {
  require_routable(routing.tokens, routing.choices);
  require(routing.id_type == NYBBLE_IDS_INT32 || routing.id_type == NYBBLE_IDS_INT64,
          "the ids have the type {}; use NYBBLE_IDS_INT32 or NYBBLE_IDS_INT64", routing.id_type);
  require(!routing.weights_on_input || routing.weights != nullptr || routing.tokens == 0,
          "weights_on_input is set, but the routing has no weights");
  const auto array = [&](const char* name, const void* data, size_t offset, DType dtype) {
    const uintptr_t start = offset + (addressing == Addressing::pointers ? reinterpret_cast<uintptr_t>(data) : 0);
    require(start % size_of(dtype) == 0, "{} starts at {:#x}; it must be aligned to {} bytes", name, start,
            size_of(dtype));
    return make_view(name,
                     {sizeof(nybble_view), const_cast<void*>(data), static_cast<nybble_dtype>(dtype), routing.tokens,
                      routing.choices, NYBBLE_CONTIGUOUS, offset},
                     Types::with_f64, addressing);
  };
  return {array("the array of ids", routing.ids, routing.ids_offset,
                routing.id_type == NYBBLE_IDS_INT64 ? DType::f64 : DType::f32),
          routing.weights != nullptr
              ? array("the array of weights", routing.weights, routing.weights_offset, DType::f32)
              : View{},
          routing.weights_on_input};
}

RoutedProduct read_product(const nybble_packed* handle, const nybble_view* bias) {
  const PackedMatrix& w = matrix_of(handle);
  RoutedProduct product{&w, {.gate = w.descriptor.gate}};
  if (bias != nullptr) {
    product.epilogue.bias = read_view("the bias", bias, Types::kernel, w.device->addressing());
    require_shape("the bias", product.epilogue.bias, w.descriptor.experts, w.descriptor.original.n);
  }
  return product;
}

void require_matching(const PackedMatrix& first, const PackedMatrix& down) {
  require(first.device->info().name == down.device->info().name,
          "gate_up is on {} and down on {}; both must be on one device", first.device->info().name,
          down.device->info().name);
  require(first.descriptor.experts == down.descriptor.experts,
          "gate_up has {} experts and down has {}; they must agree", first.descriptor.experts, down.descriptor.experts);
  require(first.descriptor.gate.exists(), "gate_up was packed without a gate or an activation; it needs one");
  require(!down.descriptor.gate.exists(), "down was packed with a gate or an activation; only gate_up has one");
  require(first.descriptor.outputs() == down.descriptor.original.k,
          "gate_up has {} outputs and down has {} inputs; they must agree", first.descriptor.outputs(),
          down.descriptor.original.k);
}

std::array<RoutedProduct, 2> read_layer(const nybble_expert_layer* layer) {
  const nybble_expert_layer both = read_struct("the layer", layer);
  const std::array products{read_product(both.gate_up, both.gate_up_bias), read_product(both.down, both.down_bias)};
  require_matching(*products[0].w, *products[1].w);
  return products;
}

// No option changes it, but they are checked like those of a call.
size_t scratch_for(std::span<const RoutedProduct> products, int64_t max_tokens, int64_t choices,
                   const nybble_matmul_options* options) {
  require_routable(max_tokens, choices);
  read_options(options_or_defaults(options));
  return routed_scratch_bytes(products, max_tokens, choices, DType::f32, DType::f32);
}

void run(const nybble_view* x_view, std::span<RoutedProduct> products, const nybble_routing* routing,
         const nybble_view* y_view, const nybble_matmul_options& given) {
  const Addressing addressing = products[0].w->device->addressing();
  const Routes routes = read_routes(read_struct("the routing", routing), addressing);
  const View x = read_view("x", x_view, Types::kernel, addressing);
  require(given.x_scales == nullptr, "the options have x_scales; experts take an x of f16, bf16 or f32");
  const View y = read_view("y", y_view, Types::kernel, addressing);
  const View c = given.c != nullptr ? read_view("c", given.c, Types::kernel, addressing) : View{};
  require_shape("x", x, x.rows == routes.pairs() ? x.rows : routes.ids.rows, products[0].w->descriptor.original.k);
  require_shape("y", y, routes.pairs() / routes.summed(), products.back().w->descriptor.outputs());
  const Epilogue epilogue = make_epilogue(y, given.alpha, given.beta, given.c != nullptr ? &c : nullptr);
  const MatmulOptions options = read_options(given);

  const View scratch = memory_view(options.scratch, addressing);
  const auto require_unwritten = [&](const char* name, const View& read) {
    require(!overlap(read, y) && !overlap(read, scratch), "{} overlaps y or the scratch; they must share no memory",
            name);
  };
  require_unwritten("x", x);
  require_unwritten("the array of ids", routes.ids);
  require_unwritten("the array of weights", routes.weights);
  for (const RoutedProduct& product : products) {
    require_unwritten("the packed matrix", memory_view(product.w->blob, addressing));
    require_unwritten("the bias", product.epilogue.bias);
  }
  require(!overlap(scratch, y) && !overlap(scratch, c), "the scratch overlaps y or c; it must share no memory");
  if (!x.empty()) multiply_routed({x, routes, products, epilogue}, options);
}

}  // namespace
}  // namespace nybble::impl

using namespace nybble::impl;

nybble_status nybble_routed_matmul(const nybble_view* x, const nybble_packed* w, const nybble_routing* routing,
                                   const nybble_view* y, const nybble_matmul_options* options) {
  return guarded([&] {
    const auto given = options_or_defaults(options);
    std::array products{read_product(w, given.bias)};
    run(x, products, routing, y, given);
  });
}

nybble_status nybble_expert_block(const nybble_view* x, const nybble_expert_layer* layer, const nybble_routing* routing,
                                  const nybble_view* y, const nybble_matmul_options* options) {
  return guarded([&] {
    const auto given = options_or_defaults(options);
    require(given.bias == nullptr, "the options have a bias; a block takes its two in the layer");
    std::array products = read_layer(layer);
    run(x, products, routing, y, given);
  });
}

nybble_status nybble_routed_scratch_bytes(const nybble_packed* w, int64_t max_tokens, int64_t choices,
                                          const nybble_matmul_options* options, size_t* bytes) {
  return guarded([&] {
    *not_null("bytes", bytes) = scratch_for(std::array{read_product(w, nullptr)}, max_tokens, choices, options);
  });
}

nybble_status nybble_expert_block_scratch_bytes(const nybble_expert_layer* layer, int64_t max_tokens, int64_t choices,
                                                const nybble_matmul_options* options, size_t* bytes) {
  return guarded([&] { *not_null("bytes", bytes) = scratch_for(read_layer(layer), max_tokens, choices, options); });
}

nybble_status nybble_unstable_routed_plan(const nybble_packed* w, int64_t tokens, int64_t choices, nybble_dtype dtype,
                                          const nybble_matmul_options* options, const char** plan) {
  return guarded([&] {
    thread_local std::string text;
    require_routable(tokens, choices);
    const PackedMatrix& matrix = matrix_of(w);
    View x =
        make_view("x", {sizeof(nybble_view), nullptr, dtype, 0, matrix.descriptor.original.k, NYBBLE_CONTIGUOUS, 0},
                  Types::kernel, Addressing::pointers);
    x.rows = micro_batch_tokens(*matrix.device, tokens, choices, x.dtype, x.dtype);
    const MatmulOptions given = read_options(options_or_defaults(options));
    text = x.empty() ? "none" : matrix.device->describe_routed_plan(x, choices, matrix, given);
    *not_null("plan", plan) = text.c_str();
  });
}
