"""nybble's experts in the place of a model's own."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from nybble._packed import Gate
from nybble._transformers.probing import recognize_gate
from nybble.torch import Experts
from nybble.torch._module import PackedModule


def _is_llama4(module: Any) -> bool:
    """Only transformers' own, since the code of the block around them is replaced too."""
    return type(module).__name__ == "Llama4TextExperts" and type(module).__module__.startswith("transformers.")


def stacks_of(module: Any) -> tuple[str, ...]:
    """The names of the first and the second stack, if the module is experts that compute in transformers' usual way."""
    if not hasattr(type(module), "_apply_gate") and not _is_llama4(module):
        return ()
    stacks = ("gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj")
    return stacks if all(getattr(module._parameters.get(name), "ndim", 0) == 3 for name in stacks) else ()


def is_transposed(module: Any) -> bool:
    """Whether its weights have the inputs first."""
    return isinstance(module, Conv1D) or _is_llama4(module) or getattr(module, "is_transposed", False)


def _activate_halves(module: Any, sums: Tensor) -> Tensor:
    gate, up = sums.chunk(2, dim=-1)
    hidden: Tensor = module.act_fn(gate) * up
    return hidden


def _activate_all(module: Any, sums: Tensor) -> Tensor:
    hidden: Tensor = module.act_fn(sums)
    return hidden


def _activation_of(module: Any) -> Any:
    if not getattr(module, "has_gate", True):
        return _activate_all
    return getattr(type(module), "_apply_gate", _activate_halves)


def _has_norm(module: Any) -> bool:
    return getattr(module, "has_post_expert_norm", False)


def fused_gate_of(module: Any) -> Gate | None:
    """None unless the kernels can do all that lies around the two products."""
    if _has_norm(module):
        return None
    limit, sharpness = getattr(module, "limit", 7.0), getattr(module, "alpha", 1.702)
    return recognize_gate(lambda sums: _activation_of(module)(module, sums), limit, sharpness)


class ModelExperts(Experts):
    """Keeps the original's other weights. An activation that the kernels lack runs as its code."""

    _is_hf_initialized = True

    def __init__(self, original: Any, stacks: dict[str, PackedModule]) -> None:
        torch.nn.Module.__init__(self)
        if next(iter(stacks.values())).gate is None:
            self._modules.update(original._modules)
        self._buffers.update(original._buffers)
        self._non_persistent_buffers_set.update(original._non_persistent_buffers_set)
        self._parameters.update(
            {name: one for name, one in original._parameters.items() if not name.startswith((*stacks,))}
        )
        self._modules.update(stacks)
        self.batch_invariant = False
        self.activations = "int16"
        self._first = next(iter(stacks))
        self._activate = _activation_of(original)
        self._normalize = type(original)._apply_post_expert_norm if _has_norm(original) else None

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        first: Any = self._modules[self._first]
        if first.gate is not None:
            return super().forward(hidden_states, top_k_index, top_k_weights)
        if self.weights_on_input:
            hidden_states = (hidden_states[..., None, :] * top_k_weights[..., None]).to(hidden_states.dtype)
            top_k_weights = torch.ones_like(top_k_weights)
        sums = self._routed_linear(hidden_states, top_k_index, None, first)
        hidden = self._activate(self, sums.flatten(0, -2)).unflatten(0, top_k_index.shape).to(sums.dtype)
        if self._normalize is None:
            return self._routed_linear(hidden, top_k_index, top_k_weights, self.down_proj)
        pairs = self._routed_linear(hidden, top_k_index, None, self.down_proj)
        pairs = self._normalize(self, pairs.flatten(0, -2), top_k_index.flatten()).view(pairs.shape)
        return torch.sum(pairs * top_k_weights[..., None], -2).to(hidden_states.dtype)


class Llama4Experts(ModelExperts):
    weights_on_input = True


def replace_experts(original: Any, stacks: dict[str, PackedModule]) -> ModelExperts:
    return (Llama4Experts if _is_llama4(original) else ModelExperts)(original, stacks)
