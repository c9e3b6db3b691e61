#include "harness/experts.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

namespace nybble::harness {
namespace {

// A row for each pair; zeros for one that has no expert.
std::vector<double> exact_pairs(const HostArray& x, const HostExperts& w, const HostRouting& routing) {
  const int64_t n = w.matrices.front().n();
  const int64_t outputs = w.outputs();
  const std::vector<double> biases = w.bias ? w.bias->values() : std::vector<double>(w.matrices.size() * n);
  std::vector<double> results(routing.pairs() * outputs);
  for (int64_t expert = 0; expert < std::ssize(w.matrices); ++expert) {
    const std::vector<int64_t> pairs = routing.pairs_of(expert);
    if (pairs.empty()) continue;
    const std::vector<double> sums = exact_product(inputs_of(x, routing, pairs), w.matrices[expert]).values();
    for (int64_t i = 0; i < std::ssize(pairs); ++i) {
      const auto sum = [&](int64_t column) { return sums[i * n + column] + biases[expert * n + column]; };
      for (int64_t output = 0; output < outputs; ++output) {
        const GateColumns columns(w.gate.value_or(Gate{}), output, outputs);
        results[pairs[i] * outputs + output] =
            w.gate ? exact_gate(*w.gate, sum(columns.g), sum(columns.u)) : sum(output);
      }
    }
  }
  return results;
}

HostArray rounded_pairs(const HostArray& x, const HostExperts& w, const HostRouting& routing, DType dtype) {
  return {dtype, {exact_pairs(x, w, routing).data(), DType::f64, routing.pairs(), w.outputs()}};
}

}  // namespace

double exact_gate(const Gate& gate, double g, double u) {
  if (gate.rows == GateRows::ungated) u = 1;
  switch (gate.activation) {
    case GateActivation::silu: return g / (1 + std::exp(-g)) * u;
    case GateActivation::gelu: return g / 2 * std::erfc(-g / std::numbers::sqrt2) * u;
    case GateActivation::gelu_tanh:
      return g / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (g + 0.044715 * g * g * g))) * u;
    case GateActivation::squared_relu: return (g < 0 ? 0 : g * g) * u;
    case GateActivation::clamped_swiglu: break;
  }
  g = std::min<double>(g, gate.limit);
  return g / (1 + std::exp(-gate.sharpness * g)) * (std::clamp<double>(u, -gate.limit, gate.limit) + 1);
}

HostArray inputs_of(const HostArray& x, const HostRouting& routing, std::vector<int64_t> pairs) {
  for (int64_t& pair : pairs) pair /= routing.pairs() / x.rows();
  return x.select_rows(pairs);
}

HostArray weighted_inputs(const HostArray& x, const HostRouting& routing) {
  std::vector<int64_t> pairs(routing.pairs());
  std::iota(pairs.begin(), pairs.end(), 0);
  std::vector<double> values = inputs_of(x, routing, pairs).values();
  for (size_t at = 0; at < values.size(); ++at)
    values[at] = static_cast<float>(values[at] * routing.weights[at / x.columns()]);
  return {x.dtype(), {values.data(), DType::f64, routing.pairs(), x.columns()}};
}

HostArray exact_routed(const HostArray& x, const HostExperts& w, const HostRouting& routing, DType y_type) {
  if (routing.weights_on_input) return exact_routed(weighted_inputs(x, routing), w, with_unit_weights(routing), y_type);
  const HostArray pairs = rounded_pairs(x, w, routing, y_type);
  if (routing.weights.empty()) return {DType::f64, pairs.view()};
  const std::vector<double> terms = pairs.values();
  const int64_t outputs = w.outputs();
  std::vector<double> sums(routing.tokens() * outputs);
  for (int64_t pair = 0; pair < routing.pairs(); ++pair) {
    if (routing.ids[pair] < 0 || routing.ids[pair] >= std::ssize(w.matrices)) continue;
    for (int64_t output = 0; output < outputs; ++output) {
      sums[pair / routing.choices * outputs + output] += routing.weights[pair] * terms[pair * outputs + output];
    }
  }
  return {DType::f64, {sums.data(), DType::f64, routing.tokens(), outputs}};
}

HostArray exact_block(const HostArray& x, const HostExperts& gate_up, const HostExperts& down,
                      const HostRouting& routing, DType y_type) {
  if (routing.weights_on_input) {
    return exact_block(weighted_inputs(x, routing), gate_up, down, with_unit_weights(routing), y_type);
  }
  return exact_routed(rounded_pairs(x, gate_up, routing, x.dtype()), down, routing, y_type);
}

// In 16 bits a block rounds up to five times: both matrices, the hidden values, the pairs and y. Each adds 0.43 of the
// unit roundoff, and the gate nearly doubles the first. Roundings that fall the other way than here count twice.
double promised_routed_error(DType x_type, DType y_type, Activations activations) {
  const auto unit = [](DType dtype) { return dtype == DType::bf16 ? 0x1p-8 : dtype == DType::f16 ? 0x1p-11 : 0; };
  if (activations == Activations::fp8) return 2 * fp8_error;
  return 2 * std::max(unit(x_type), unit(y_type)) + 2 * (activations == Activations::int8 ? int8_error : f32_error);
}

}  // namespace nybble::harness
