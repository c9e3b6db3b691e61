"""Tells what a model's own code computes, by trying it. Names and configs differ too much to trust."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from nybble._packed import Gate

PROBED_OUTPUTS = 64

_norms: dict[Any, tuple[float, float] | None] = {}


def shallow_copy(module: torch.nn.Module) -> Any:
    """It shares all tensors and children, but its own can be replaced. `copy.copy` would pack weights anew."""
    twin = object.__new__(type(module))
    vars(twin).update(
        vars(module), **{name: dict(vars(module)[name]) for name in ("_parameters", "_buffers", "_modules")}
    )
    return twin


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


def recognize_norm(module: torch.nn.Module) -> tuple[float, float] | None:
    """The epsilon and the weight's offset, if it computes what `nybble.rms_norm` does."""
    weight = module._parameters.get("weight")
    if "RMSNorm" not in type(module).__name__ or weight is None or weight.ndim != 1:
        return None
    if len(module._parameters) > 1 or module._modules or module._buffers:
        return None
    settings = [(name, repr(one)) for name, one in vars(module).items() if name[0] != "_"]
    if (kind := (type(module).forward, len(weight), *settings)) not in _norms:
        _norms[kind] = _probe_norm(module, len(weight))
    return _norms[kind]


def _probe_norm(module: torch.nn.Module, width: int) -> tuple[float, float] | None:
    epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if not isinstance(epsilon, float) or len(inspect.signature(module.forward).parameters) > 1:
        return None
    weight, *rows = torch.randn(5, width, generator=torch.Generator().manual_seed(0), device="cpu", dtype=torch.float32)
    x = torch.stack([scale * row for scale, row in zip((epsilon**0.5, 0.1, 1, 1000), rows, strict=True)])
    probe = shallow_copy(module)
    probe._parameters["weight"] = weight
    normalized = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon)
    theirs = probe.forward(x)
    fits = (one for one in (0.0, 1.0) if torch.allclose(theirs, normalized * (one + weight), 1e-4, 1e-5))
    return next(((epsilon, offset) for offset in fits), None)
