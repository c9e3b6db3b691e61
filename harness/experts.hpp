// Gates and layers of experts in float64.
#pragma once

#include <optional>

#include "harness/accuracy.hpp"
#include "harness/routing.hpp"

namespace nybble::harness {

constexpr int64_t rows_per_output(const std::optional<Gate>& gate) {
  return gate && gate->rows != GateRows::ungated ? 2 : 1;
}

// Where one of `outputs` finds its two sums. Ungated, they are the same.
struct GateColumns {
  GateColumns(const Gate& gate, int64_t output, int64_t outputs)
      : g(gate.rows == GateRows::interleaved ? 2 * output : output),
        u(gate.rows == GateRows::halves ? g + outputs : g + rows_per_output(gate) - 1) {}

  int64_t g;
  int64_t u;
};

// Ungated, it ignores u.
double exact_gate(const Gate& gate, double g, double u);

struct HostExperts {
  int64_t outputs() const { return matrices.front().n() / rows_per_output(gate); }

  std::vector<QuantizedMatrix> matrices;
  std::optional<Gate> gate = {};
  std::optional<HostArray> bias = {};
};

// The rows of x that these pairs multiply. It has one for each token or for each pair.
HostArray inputs_of(const HostArray& x, const HostRouting& routing, std::vector<int64_t> pairs);

// A row for each pair: its row of x times its weight in f32, rounded to x's type.
HostArray weighted_inputs(const HostArray& x, const HostRouting& routing);

// Both round what lies between their steps, as the library does: a pair's result to `y_type`, and a block's hidden
// values to x's type.
HostArray exact_routed(const HostArray& x, const HostExperts& w, const HostRouting& routing, DType y_type);
HostArray exact_block(const HostArray& x, const HostExperts& gate_up, const HostExperts& down,
                      const HostRouting& routing, DType y_type);

// The most relative L2 error that either may have against those.
double promised_routed_error(DType x_type, DType y_type, Activations activations = Activations::int16);

}  // namespace nybble::harness
