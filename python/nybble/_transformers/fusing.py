"""Joins layers that multiply the same x, so that each group is one launch."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nybble._matrix import join
from nybble._packed import Gate
from nybble._transformers.probing import PROBED_OUTPUTS, recognize_gate
from nybble.torch import Linear

QKV = ("q_proj", "k_proj", "v_proj")


class Fused(torch.nn.Module):
    """Stands where one of the joined layers stood. PEFT refuses to adapt it, and would pass over a missing name."""

    def extra_repr(self) -> str:
        return "load with fuse=False to adapt this layer"

    def __deepcopy__(self, memo: dict[int, Any]) -> Fused:
        if not memo:  # by itself, as for PEFT's modules_to_save
            raise ValueError("a layer that was fused has no weights to copy; load the model with fuse=False")
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *reports: Any) -> None:
        if keys := [key for key in state_dict if key.startswith(prefix)]:
            raise ValueError(f"{keys[0]} belongs to a layer that was fused; load the model with fuse=False")


class GatedMLP(torch.nn.Module):
    def __init__(self, gate_up_proj: Linear, down_proj: torch.nn.Module) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = Fused(), Fused()
        self.gate_up_proj = gate_up_proj
        self.down_proj = down_proj

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.down_proj(self.gate_up_proj(x))
        return y


class _SharedProduct:
    """The first part to see an x multiplies for all, and each then takes its own outputs once."""

    def __init__(self, attention: torch.nn.Module, widths: list[int]) -> None:
        # An adapter may replace the layer, so it is looked up each time. A cycle would outlive `del model`.
        self.attention: Any = weakref.ref(attention)
        self.widths = widths
        self.waiting: dict[int, tuple[Tensor, Tensor]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _SharedProduct, (self.attention(), self.widths)

    def take(self, index: int, x: Tensor) -> Tensor:
        ready = self.waiting.pop(index, None)
        if ready is not None and ready[0] is x:
            return ready[1]
        parts: list[Tensor] = self.attention().qkv_proj(x).split(self.widths, dim=-1)
        self.waiting = {other: (x, part) for other, part in enumerate(parts) if other != index}
        return parts[index]


class Part(Fused):
    """One of q, k and v, so that the model's own code runs unchanged."""

    def __init__(self, product: _SharedProduct, index: int) -> None:
        super().__init__()
        self.product = product
        self.index = index

    def forward(self, x: Tensor) -> Tensor:
        return self.product.take(self.index, x)


def joined_bias(layers: Sequence[Linear]) -> Tensor | None:
    if not (given := [one.bias for one in layers if one.bias is not None]):
        return None
    return torch.cat([given[0].new_zeros(one.out_features) if one.bias is None else one.bias for one in layers])


def _join_layers(layers: Sequence[torch.nn.Module | None], gate: Gate | None = None) -> Linear | None:
    """None unless all are 4-bit, lie on one device, and group their inputs alike."""
    linears = [layer for layer in layers if isinstance(layer, Linear)]
    if len(linears) < len(layers) or len({linear.weight.device for linear in linears}) > 1:
        return None
    try:
        matrix = join(linear.packed().unpack() for linear in linears)
    except ValueError:
        return None
    return Linear(matrix, joined_bias(linears), device=linears[0].weight.device, gate=gate)


def _fuse_attention(module: torch.nn.Module) -> None:
    layers = [module._modules.get(name) for name in QKV]
    if (joined := _join_layers(layers)) is None:
        return
    product = _SharedProduct(module, [layer.out_features for layer in layers if isinstance(layer, Linear)])
    module.qkv_proj = joined
    for index, name in enumerate(QKV):
        setattr(module, name, Part(product, index))


def gate_of(module: torch.nn.Module) -> Gate | None:
    """None unless the module is an MLP whose gate the kernels can apply."""
    if module._modules.keys() != {"gate_proj", "up_proj", "down_proj", "act_fn"} or module._parameters:
        return None
    # Its own forward, around products that do nothing.
    products: dict[str, Callable[[Tensor], Tensor]] = {
        "gate_proj": lambda sums: sums[..., :PROBED_OUTPUTS],
        "up_proj": lambda sums: sums[..., PROBED_OUTPUTS:],
        "down_proj": lambda hidden: hidden,
    }
    probe = copy.copy(module)
    probe.__dict__.update(products)
    return recognize_gate(lambda sums: type(module).forward(probe, sums))


def _fuse_mlp(module: torch.nn.Module) -> GatedMLP | None:
    gate = gate_of(module)
    joined = _join_layers([module._modules["gate_proj"], module._modules["up_proj"]], gate) if gate else None
    return None if joined is None else GatedMLP(joined, module.get_submodule("down_proj")).eval()


def fuse_layers(module: torch.nn.Module) -> None:
    _fuse_attention(module)
    for name in list(module._modules):
        if (child := module._modules[name]) is not None:
            fuse_layers(child)
            setattr(module, name, _fuse_mlp(child) or child)
