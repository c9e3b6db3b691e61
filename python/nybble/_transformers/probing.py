"""Tells what a model's own code computes, by trying it. Names and configs differ too much to trust."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from nybble._packed import Gate

PROBED_OUTPUTS = 64


def _activate(activation: str, sums: Tensor) -> Tensor:
    if activation == "silu":
        return functional.silu(sums)
    if activation == "squared_relu":
        return functional.relu(sums).square()
    return functional.gelu(sums, approximate="none" if activation == "gelu" else "tanh")


def _apply(gate: Gate, sums: Tensor) -> Tensor:
    if gate.rows == "ungated":
        return _activate(gate.activation, sums)
    g, u = sums.chunk(2, dim=-1) if gate.rows == "halves" else (sums[..., ::2], sums[..., 1::2])
    if gate.activation == "clamped_swiglu":
        g = g.clamp(max=gate.limit)
        return g * torch.sigmoid(gate.sharpness * g) * (u.clamp(-gate.limit, gate.limit) + 1)
    return _activate(gate.activation, g) * u


def _candidates(limit: float, sharpness: float) -> Iterator[Gate]:
    for rows in ("halves", "interleaved", "ungated"):
        for activation in ("silu", "gelu", "gelu_tanh"):
            yield Gate(rows=rows, activation=activation)
        if rows == "ungated":
            yield Gate(rows=rows, activation="squared_relu")
        else:
            yield Gate(rows=rows, activation="clamped_swiglu", limit=limit, sharpness=sharpness)


def recognize_gate(function: Callable[[Tensor], Tensor], limit: float = 7.0, sharpness: float = 1.702) -> Gate | None:
    """`function` takes the sums of gate and up together, or of up alone."""
    sums = torch.randn(1, 16, 2 * PROBED_OUTPUTS, generator=torch.Generator().manual_seed(0), device="cpu")
    sums *= torch.logspace(-1, 3, 16, device="cpu")[:, None]
    try:
        theirs = function(sums)
    except RuntimeError:  # it has weights of its own
        return None
    for gate in _candidates(limit, sharpness):
        ours = _apply(gate, sums)
        if isinstance(theirs, Tensor) and theirs.shape == ours.shape and torch.allclose(theirs, ours, 1e-4, 1e-4):
            return gate
    return None


def is_plain_product(module: torch.nn.Module) -> bool:
    """Whether it is a linear layer that does nothing else, as a subclass or a hook might."""
    if module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module):
        return False
    if type(module) in (torch.nn.Linear, Conv1D):
        return True
    if not isinstance(module, torch.nn.Linear) or module._modules or module._buffers:
        return False
    methods = {name for name, _ in inspect.getmembers(type(module), callable) if name[0] != "_"}
    if len(inspect.signature(module.forward).parameters) > 1 or not methods <= {*dir(torch.nn.Linear)}:
        return False
    x, weight, bias = torch.randn(3, 4, 4, generator=torch.Generator().manual_seed(0), device="cpu")
    given = {"weight": weight, "bias": None if module.bias is None else bias[0]}
    probe = copy.copy(module)
    probe.__dict__.update(given)
    try:
        return module._parameters.keys() == given.keys() and torch.allclose(
            probe.forward(x), functional.linear(x, weight, given["bias"]), atol=1e-5
        )
    except (RuntimeError, TypeError):
        return False


def adds_one_to_its_weight(module: torch.nn.Module) -> bool:
    """Whether it is a norm that multiplies by 1 + weight."""
    weight = module._parameters.get("weight")
    if weight is None or "Norm" not in type(module).__name__:
        return False
    probe = copy.copy(module)
    probe.__dict__.update({name: torch.zeros(weight.shape, device="cpu") for name in ("weight", "bias")})
    try:
        return bool(probe.forward(torch.arange(float(len(weight)), device="cpu")[None]).any())
    except (RuntimeError, TypeError, ValueError):
        return False
