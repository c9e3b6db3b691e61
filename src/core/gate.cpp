#include "core/gate.hpp"

#include <cmath>
#include <numbers>

#include "core/error.hpp"

namespace nybble::impl {

Gate make_gate(const nybble_gate& gate) {
  require(gate.rows == NYBBLE_GATE_HALVES || gate.rows == NYBBLE_GATE_INTERLEAVED || gate.rows == NYBBLE_GATE_UNGATED,
          "the gate's rows are {}; use NYBBLE_GATE_HALVES, NYBBLE_GATE_INTERLEAVED or NYBBLE_GATE_UNGATED", gate.rows);
  const nybble_gate defaults = NYBBLE_GATE_INIT;
  require(
      gate.activation == NYBBLE_GATE_CLAMPED_SWIGLU ||
          (gate.limit == defaults.limit && gate.sharpness == defaults.sharpness),
      "the gate has a limit of {} and a sharpness of {}, which only the clamped SwiGLU takes; leave them at {} and {}",
      gate.limit, gate.sharpness, defaults.limit, defaults.sharpness);
  Gate made{static_cast<GateRows>(gate.rows)};
  switch (gate.activation) {
    case NYBBLE_GATE_SILU: made.slope = {1}; break;
    // A minimax fit to the logit of the normal distribution. GELU is then within 1e-6.
    case NYBBLE_GATE_GELU:
      made.slope = {1.59574586F, 7.27298338e-2F, -1.14710867e-4F, -9.47963135e-5F, 5.62497151e-6F, -1.14218676e-7F};
      break;
    // (1 + tanh z) / 2 is sigmoid(2z).
    case NYBBLE_GATE_GELU_TANH: made.slope = {1.59576912F, 1.59576912F * 0.044715F}; break;
    // So steep a sigmoid is exactly 1 for every g whose square is not 0.
    case NYBBLE_GATE_SQUARED_RELU: made = {.rows = made.rows, .slope = {0x1p100F}, .floor = 0, .squares = true}; break;
    case NYBBLE_GATE_CLAMPED_SWIGLU:
      require(made.has_gate_rows(), "the clamped SwiGLU combines a gate with up, so its rows cannot be ungated");
      require(gate.limit > 0 && std::isfinite(gate.sharpness),
              "the gate has a limit of {} and a sharpness of {}; the one must be positive, and the other finite",
              gate.limit, gate.sharpness);
      made = {made.rows, gate.limit, 1, {gate.sharpness}};
      break;
    default:
      fail(NYBBLE_INVALID_ARGUMENT,
           "the gate's activation is {}; use NYBBLE_GATE_SILU, NYBBLE_GATE_GELU, NYBBLE_GATE_GELU_TANH, "
           "NYBBLE_GATE_CLAMPED_SWIGLU or NYBBLE_GATE_SQUARED_RELU",
           gate.activation);
  }
  for (float& coefficient : made.slope) coefficient *= -std::numbers::log2e_v<float>;
  return made;
}

}  // namespace nybble::impl
