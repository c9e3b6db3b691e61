from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from nybble._frameworks import Array
from nybble._matrix import QuantizedMatrix
from nybble._packed import Gate
from nybble.torch._derivatives import is_transformed, transformed_expert_block
from nybble.torch._module import PackedModule


class Experts(torch.nn.Module):
    """The experts of a mixture-of-experts layer, without its router. They give no gradient."""

    def __init__(
        self,
        gate_up: Sequence[QuantizedMatrix],
        down: Sequence[QuantizedMatrix],
        *,
        gate_up_bias: Array | None = None,
        down_bias: Array | None = None,
        device: str | torch.device = "cpu",
        gate: Gate | None = None,
        batch_invariant: bool = False,
    ) -> None:
        """`gate` is by default SiLU, with the gate's rows before up's."""
        super().__init__()
        self.gate_up_proj = PackedModule(gate_up, gate_up_bias, gate or Gate(), device, is_stack=True)
        self.down_proj = PackedModule(down, down_bias, None, device, is_stack=True)
        self.num_experts = len(down)
        self.batch_invariant = batch_invariant

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """For x of [..., hidden], and the router's ids and weights of [..., choices]."""
        stacks = [part for w in (self.gate_up_proj, self.down_proj) for part in (w.weight, w._descriptor, w.bias)]
        block = transformed_expert_block if is_transformed() else torch.ops.nybble.expert_block
        y: Tensor = block(hidden_states, top_k_index, top_k_weights, *stacks, self.batch_invariant)
        return y
