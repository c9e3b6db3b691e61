#pragma once

#include <nybble/experts.h>
#include <nybble/matmul.hpp>

namespace nybble {

enum class IdType : nybble_id_type { int32 = NYBBLE_IDS_INT32, int64 = NYBBLE_IDS_INT64 };

// See nybble_routing.
struct Routing {
  int64_t tokens = 0;
  int64_t choices = 1;
  const void* ids = nullptr;
  const void* weights = nullptr;
  size_t ids_offset = 0;  // in bytes
  size_t weights_offset = 0;
  IdType id_type = IdType::int32;
  bool weights_on_input = false;
};

struct ExpertLayer {
  PackedMatrix gate_up;
  PackedMatrix down;
  View gate_up_bias = {};  // left as 0 x 0 if there is none
  View down_bias = {};
};

namespace detail {

inline nybble_routing to_c(const Routing& routing) {
  return {
      sizeof(nybble_routing),  routing.tokens,     routing.choices,        routing.ids,
      routing.weights,         routing.ids_offset, routing.weights_offset, static_cast<nybble_id_type>(routing.id_type),
      routing.weights_on_input};
}

// The C layer with the views that it points to.
struct CExpertLayer {
  explicit CExpertLayer(const ExpertLayer& from)
      : gate_up_bias(to_c(from.gate_up_bias)),
        down_bias(to_c(from.down_bias)),
        layer{sizeof(nybble_expert_layer), from.gate_up.handle(), from.down.handle(), if_given(gate_up_bias),
              if_given(down_bias)} {}
  CExpertLayer(const CExpertLayer&) = delete;
  CExpertLayer& operator=(const CExpertLayer&) = delete;

  const nybble_expert_layer* get() const { return &layer; }

  nybble_view gate_up_bias;
  nybble_view down_bias;
  nybble_expert_layer layer;
};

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
  check(nybble_expert_block(address(to_c(x)), CExpertLayer(layer).get(), address(to_c(routing)), address(to_c(y)),
                            CMatmulOptions(options).get()));
}

inline size_t routed_scratch_bytes(const PackedMatrix& w, int64_t max_tokens, int64_t choices,
                                   const MatmulOptions& options = {}) {
  using namespace detail;
  return receive<size_t>(0, nybble_routed_scratch_bytes, w.handle(), max_tokens, choices,
                         CMatmulOptions(options).get());
}

inline size_t expert_block_scratch_bytes(const ExpertLayer& layer, int64_t max_tokens, int64_t choices,
                                         const MatmulOptions& options = {}) {
  using namespace detail;
  return receive<size_t>(0, nybble_expert_block_scratch_bytes, CExpertLayer(layer).get(), max_tokens, choices,
                         CMatmulOptions(options).get());
}

}  // namespace nybble
