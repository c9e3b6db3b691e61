"""Tensor parallelism on torch.distributed. Each rank packs only its own part of the matrix."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nybble._frameworks import Array
from nybble._matrix import QuantizedMatrix
from nybble._products import Activations
from nybble.torch._linear import Linear


def _own_part(total: int, what: str, group: dist.ProcessGroup | None) -> slice:
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    if total < ranks:
        raise ValueError(f"the matrix has {total} {what}, too few for {ranks} ranks")
    return slice(total * rank // ranks, total * (rank + 1) // ranks)


class _SumOverRanks(torch.autograd.Function):
    """Adds up values on the way forward, or gradients on the way back."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup | None, on_the_way_back: bool) -> Tensor:
        ctx.group, ctx.on_the_way_back = group, on_the_way_back
        return x.view_as(x) if on_the_way_back else _sum(x, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _sum(gradient, ctx.group) if ctx.on_the_way_back else gradient, None, None


def _sum(x: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


class ColumnParallelLinear(torch.nn.Module):
    """Takes all of x, and gives the outputs in `self.part`, with no communication."""

    def __init__(
        self,
        matrix: QuantizedMatrix,
        bias: Array | None = None,
        *,
        group: dist.ProcessGroup | None = None,
        device: str | torch.device = "cpu",
        batch_invariant: bool = False,
        activations: Activations = "int16",
    ) -> None:
        super().__init__()
        self.group = group
        self.part = _own_part(matrix.n, "outputs", group)
        own_bias = None if bias is None else bias[self.part]
        own = matrix.slice_n(self.part.start, self.part.stop)
        self.shard = Linear(own, own_bias, device=device, batch_invariant=batch_invariant, activations=activations)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.shard(_SumOverRanks.apply(x, self.group, True))
        return y


class RowParallelLinear(torch.nn.Module):
    """Takes the inputs in `self.part`, as a ColumnParallelLinear gives them, and gives all of y on every rank."""

    def __init__(
        self,
        matrix: QuantizedMatrix,
        bias: Array | None = None,
        *,
        group: dist.ProcessGroup | None = None,
        device: str | torch.device = "cpu",
        batch_invariant: bool = False,
        activations: Activations = "int16",
    ) -> None:
        super().__init__()
        self.group = group
        self.part = _own_part(matrix.k, "inputs", group)
        own_bias = bias if dist.get_rank(group) == 0 else None
        own = matrix.slice_k(self.part.start, self.part.stop)
        self.shard = Linear(own, own_bias, device=device, batch_invariant=batch_invariant, activations=activations)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = _SumOverRanks.apply(self.shard(x), self.group, False)
        return y
