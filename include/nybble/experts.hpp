#pragma once

#include <nybble/experts.h>
#include <nybble/matmul.hpp>

namespace nybble {

// See nybble_routing.
struct Routing {
  int64_t tokens = 0;
  int64_t choices = 1;
  const void* ids = nullptr;
  const void* weights = nullptr;
  size_t ids_offset = 0;  // in bytes
  size_t weights_offset = 0;
};

struct ExpertLayer {
  PackedMatrix gate_up;
  PackedMatrix down;
  View gate_up_bias = {};  // left as 0 x 0 if there is none
  View down_bias = {};
};

namespace detail {

inline nybble_routing to_c(const Routing& routing) {
  return {sizeof(nybble_routing),         routing.tokens,     routing.choices,
          const_cast<void*>(routing.ids), routing.ids_offset, const_cast<void*>(routing.weights),
          routing.weights_offset};
}

}  // namespace detail

inline void routed_matmul(const View& x, const PackedMatrix& w, const Routing& routing, const View& y,
                          const MatmulOptions& options) {
  using namespace detail;
  check(nybble_routed_matmul(address(to_c(x)), w.handle(), address(to_c(routing)), address(to_c(y)),
                             CMatmulOptions(options).get()));
}

inline void expert_block(const View& x, const ExpertLayer& layer, const Routing& routing, const View& y,
                         const MatmulOptions& options) {
  using namespace detail;
  const nybble_view gate_up_bias = to_c(layer.gate_up_bias);
  const nybble_view down_bias = to_c(layer.down_bias);
  const nybble_expert_layer c_layer{sizeof(nybble_expert_layer), layer.gate_up.handle(), layer.down.handle(),
                                    CMatmulOptions::if_given(gate_up_bias), CMatmulOptions::if_given(down_bias)};
  check(nybble_expert_block(address(to_c(x)), &c_layer, address(to_c(routing)), address(to_c(y)),
                            CMatmulOptions(options).get()));
}

inline size_t routed_scratch_bytes(const PackedMatrix& w, int64_t max_tokens, int64_t choices) {
  return detail::receive<size_t>(0, nybble_routed_scratch_bytes, w.handle(), nullptr, max_tokens, choices);
}

inline size_t routed_scratch_bytes(const ExpertLayer& layer, int64_t max_tokens, int64_t choices) {
  return detail::receive<size_t>(0, nybble_routed_scratch_bytes, layer.gate_up.handle(), layer.down.handle(),
                                 max_tokens, choices);
}

}  // namespace nybble
