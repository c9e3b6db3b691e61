"""The gradients of gates and of experts, from ordinary operations around `dequantized_product`.

Nothing but the inputs is kept from the forward pass, so the sums before a gate are worked out again.
"""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nybble._packed import Gate


def describe_gate(gate: Gate | None) -> str:
    return "" if gate is None else " ".join(map(str, dataclasses.astuple(gate)))


class Activated:
    """What a gate makes of its sums, as `hidden`, and the way back. It computes in float32, as the kernels do."""

    def __init__(self, gate: str, sums: Tensor) -> None:
        self._rows, activation, limit, sharpness = gate.split()
        g, u = self._split(sums.float())
        if activation == "clamped_swiglu":
            value, slope = _sigmoid_weighted(g.clamp(max=float(limit)), float(sharpness))
            slope, up_slope = slope * (g <= float(limit)), value * (u.abs() <= float(limit))
            u = u.clamp(-float(limit), float(limit)) + 1
        else:
            value, slope = _activate(activation, g)
            up_slope = value
        self.hidden = (value * u).to(sums.dtype)
        self._slopes = slope * u, up_slope

    @staticmethod
    def sums_for(gate: str, outputs: int) -> int:
        return outputs if gate.startswith("ungated") else 2 * outputs

    def _split(self, sums: Tensor) -> tuple[Tensor, ...]:
        if self._rows == "ungated":
            return sums, sums.new_ones(())
        return sums.chunk(2, -1) if self._rows == "halves" else sums.unflatten(-1, (-1, 2)).unbind(-1)

    def of_sums(self, gradient: Tensor) -> Tensor:
        if self._rows == "ungated":
            return (gradient * self._slopes[0]).to(gradient.dtype)
        both = [(gradient * slope).to(gradient.dtype) for slope in self._slopes]
        return torch.stack(both, -2 if self._rows == "halves" else -1).flatten(-2)


# These two give a value and its slope.
def _sigmoid_weighted(g: Tensor, sharpness: float) -> tuple[Tensor, Tensor]:
    sigmoid = torch.sigmoid(sharpness * g)
    return g * sigmoid, sigmoid * (1 + sharpness * g * (1 - sigmoid))


def _activate(activation: str, g: Tensor) -> tuple[Tensor, Tensor]:
    if activation == "silu":
        return _sigmoid_weighted(g, 1)
    if activation == "squared_relu":
        return g.relu().square(), 2 * g.relu()
    kind = "tanh" if activation == "gelu_tanh" else "none"
    slope = torch.ops.aten.gelu_backward(torch.ones_like(g), g, approximate=kind)
    return torch.nn.functional.gelu(g, approximate=kind), slope


class Stack(NamedTuple):
    """A matrix, or with `ids` the experts that they name. An id outside the stack has weights and a bias of 0."""

    product: Any  # dequantized_product, with its rules for derivatives
    blob: Tensor
    descriptor: str
    bias: Tensor | None
    ids: Tensor | None = None

    def sums(self, x: Tensor, n: int) -> Tensor:
        sums: Tensor = self.product(x, self.ids, self.blob, self.descriptor, n, False)
        return sums if self.bias is None else sums + self.own_bias(self.bias).to(sums.dtype)

    def of_x(self, gradient: Tensor, k: int) -> Tensor:
        of_x: Tensor = self.product(gradient, self.ids, self.blob, self.descriptor, k, True)
        return of_x

    def of_bias(self, gradient: Tensor) -> Tensor | None:
        if self.bias is None:
            return None
        rows = gradient.reshape(-1, gradient.shape[-1]).float()
        if self.ids is None:
            return rows.sum(0).to(self.bias.dtype)
        places = self._places(self.ids, len(self.bias)).flatten()
        return rows.new_zeros(len(self.bias) + 1, rows.shape[1]).index_add(0, places, rows)[:-1].to(self.bias.dtype)

    def own_bias(self, bias: Tensor) -> Tensor:
        if self.ids is None:
            return bias
        return torch.nn.functional.pad(bias, (0, 0, 0, 1))[self._places(self.ids, len(bias))]

    @staticmethod
    def _places(ids: Tensor, experts: int) -> Tensor:
        return torch.where((ids >= 0) & (ids < experts), ids, experts).long()


def rows_of_pairs(rows: Tensor, ids: Tensor) -> Tensor:
    """From a row for each token, unless there is one for each pair already."""
    return rows if rows.shape[:-1] == ids.shape else rows.unsqueeze(-2).expand(*ids.shape, rows.shape[-1])


def like_x(of_pairs: Tensor, x: Tensor) -> Tensor:
    return of_pairs if of_pairs.shape == x.shape else of_pairs.sum(-2)


def weighted(rows: Tensor, weights: Tensor) -> Tensor:
    """A pair without an expert has a row of zeros, which stays so even if its weight is not finite."""
    finite = weights.isfinite() | rows.any(-1)
    return (rows * torch.where(finite, weights, 0).unsqueeze(-1)).to(rows.dtype)


def dot(a: Tensor, b: Tensor) -> Tensor:
    return (a.float() * b.float()).sum(-1)


def through_weighted_sum(gradient: Tensor, x: Tensor, weights: Tensor, stack: Stack) -> tuple[Tensor, Tensor]:
    """For y = the sum of weight * (x @ w.T + bias), the gradients of x and the weights, each by the pair."""
    unweighted = stack.of_x(gradient, x.shape[-1])
    of_weights = dot(unweighted, x)
    if stack.bias is not None:
        of_weights = of_weights + dot(gradient, stack.own_bias(stack.bias))
    return weighted(unweighted, weights), of_weights.to(weights.dtype)
