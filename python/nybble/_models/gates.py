"""Tells which of nybble's gates a model's own code computes, by trying it. Names and configs differ too much."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from nybble._packed import Gate

PROBED_OUTPUTS = 64


def _apply(gate: Gate, sums: Tensor) -> Tensor:
    g, u = sums.chunk(2, dim=-1) if gate.rows == "halves" else (sums[..., ::2], sums[..., 1::2])
    if gate.activation == "clamped_swiglu":
        g = g.clamp(max=gate.limit)
        return g * torch.sigmoid(gate.sharpness * g) * (u.clamp(-gate.limit, gate.limit) + 1)
    if gate.activation == "silu":
        return functional.silu(g) * u
    return functional.gelu(g, approximate="none" if gate.activation == "gelu" else "tanh") * u


def recognize_gate(function: Callable[[Tensor], Tensor], limit: float = 7.0, sharpness: float = 1.702) -> Gate | None:
    """`function` takes the sums of gate and up together."""
    sums = torch.randn(1, 16, 2 * PROBED_OUTPUTS, generator=torch.Generator().manual_seed(0), device="cpu")
    sums *= torch.logspace(-1, 3, 16, device="cpu")[:, None]
    theirs = function(sums)
    for rows in ("halves", "interleaved"):
        for activation in ("silu", "gelu", "gelu_tanh", "clamped_swiglu"):
            gate = Gate(rows, activation, limit, sharpness)
            ours = _apply(gate, sums)
            if isinstance(theirs, Tensor) and theirs.shape == ours.shape and torch.allclose(theirs, ours, 1e-4, 1e-4):
                return gate
    return None
