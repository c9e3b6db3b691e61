from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nybble._frameworks import Array
from nybble._matrix import QuantizedMatrix
from nybble._packed import Gate
from nybble._products import Activations, checked_activations
from nybble.torch._derivatives import call
from nybble.torch._module import PackedModule, refuse_adapter


class Experts(torch.nn.Module):
    """The experts of a mixture-of-experts layer, without its router. Gradients pass through them."""

    weights_on_input = False
    _first = "gate_up_proj"  # a model may have another name for it

    def __init__(
        self,
        gate_up: Sequence[QuantizedMatrix],
        down: Sequence[QuantizedMatrix],
        *,
        gate_up_bias: Array | None = None,
        down_bias: Array | None = None,
        device: str | torch.device = "cpu",
        gate: Gate | None = None,
        weights_on_input: bool = False,
        batch_invariant: bool = False,
        activations: Activations = "int16",
    ) -> None:
        """`gate` is by default SiLU, with the gate's rows before up's. If it is ungated, `gate_up` is up alone."""
        super().__init__()
        self.gate_up_proj = PackedModule(gate_up, gate_up_bias, gate or Gate(), device, is_stack=True)
        self.down_proj = PackedModule(down, down_bias, None, device, is_stack=True)
        self.num_experts = len(down)
        self.weights_on_input = weights_on_input
        self.batch_invariant = batch_invariant
        self.activations = checked_activations(activations)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """For x of [..., hidden], and the router's ids and weights of [..., choices]."""
        first: Any = self._modules[self._first]
        stacks = [part for w in (first, self.down_proj) for part in (w.weight, w._descriptor, w.bias)]
        routed = hidden_states, top_k_index, top_k_weights
        options = self.weights_on_input, self.batch_invariant, self.activations
        return call("expert_block", *routed, *stacks, self.down_proj._shape[2], first._gate_text, *options)

    def _routed_linear(self, x: Tensor, ids: Tensor, weights: Tensor | None, stack: Any) -> Tensor:
        """As `nybble.routed_matmul`, for a stack without a gate."""
        packed = stack.weight, stack._descriptor, stack._shape[1], stack.bias
        return call("routed_linear", x, ids, weights, *packed, self.batch_invariant, self.activations)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *reports: Any) -> None:
        refuse_adapter(state_dict, prefix, 'ignore=["experts"]')
        super()._load_from_state_dict(state_dict, prefix, *reports)
