"""The registered operators. A packed matrix is two arguments: its blob as a tensor, and its descriptor as text.

Its gate comes as text too, for the gradient alone.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from nybble._products import Activations, ExpertLayer, expert_block, matmul, routed_matmul
from nybble.torch._blobs import attach

# torch.library.custom_op would add several microseconds to each call.
library = torch.library.Library("nybble", "DEF")
library.define(
    "linear(Tensor x, Tensor blob, str descriptor, int outputs, Tensor? bias, str gate, bool batch_invariant, "
    "str activations) -> Tensor"
)
library.define(
    "expert_block(Tensor x, Tensor ids, Tensor weights, Tensor gate_up, str gate_up_descriptor, Tensor? gate_up_bias, "
    "Tensor down, str down_descriptor, Tensor? down_bias, int intermediate, str gate, bool weights_on_input, "
    "bool batch_invariant, str activations) -> Tensor"
)
library.define(
    "routed_linear(Tensor x, Tensor ids, Tensor? weights, Tensor blob, str descriptor, int outputs, Tensor? bias, "
    "bool batch_invariant, str activations) -> Tensor"
)
library.define(
    "dequantized_product(Tensor x, Tensor? ids, Tensor blob, str descriptor, int columns, bool transposed) -> Tensor"
)


def _linear(
    x: Tensor,
    blob: Tensor,
    descriptor: str,
    outputs: int,
    bias: Tensor | None,
    gate: str,
    batch_invariant: bool,
    activations: Activations,
) -> Tensor:
    return matmul(x, attach(blob, descriptor), bias=bias, batch_invariant=batch_invariant, activations=activations)


def _expert_block(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    gate_up_descriptor: str,
    gate_up_bias: Tensor | None,
    down: Tensor,
    down_descriptor: str,
    down_bias: Tensor | None,
    intermediate: int,
    gate: str,
    weights_on_input: bool,
    batch_invariant: bool,
    activations: Activations,
) -> Tensor:
    layer = ExpertLayer(
        attach(gate_up, gate_up_descriptor),
        attach(down, down_descriptor),
        gate_up_bias=gate_up_bias,
        down_bias=down_bias,
    )
    if layer.down.outputs != layer.gate_up.k:
        raise ValueError(f"the experts take {layer.gate_up.k} inputs and give {layer.down.outputs}; they must agree")
    return expert_block(
        x,
        layer,
        ids,
        weights,
        weights_on_input=weights_on_input,
        batch_invariant=batch_invariant,
        activations=activations,
    )


def _routed_linear(
    x: Tensor,
    ids: Tensor,
    weights: Tensor | None,
    blob: Tensor,
    descriptor: str,
    outputs: int,
    bias: Tensor | None,
    batch_invariant: bool,
    activations: Activations,
) -> Tensor:
    return routed_matmul(
        x, attach(blob, descriptor), ids, weights, bias=bias, batch_invariant=batch_invariant, activations=activations
    )


# A gradient sums along N, and needs the sums that lie before a gate. The kernels give neither, so one matrix at a time
# is dequantized for a moment. With ids, x has a row for each.
def _dequantized_product(
    x: Tensor, ids: Tensor | None, blob: Tensor, descriptor: str, columns: int, transposed: bool
) -> Tensor:
    stack = attach(blob, descriptor)
    weights = x.new_empty(stack.n, stack.k)
    operand = weights if transposed else weights.T
    with torch.autocast(x.device.type, enabled=False):
        if ids is None:
            stack._dequantize_into(weights)
            return torch.matmul(x, operand)
        experts, order = ids.flatten().long().clamp(-1, stack.experts).sort()
        counts = torch.bincount(experts + 1, minlength=stack.experts + 2).tolist()
        rows, sums = x.reshape(-1, x.shape[-1])[order], x.new_zeros(ids.numel(), columns)
        for expert, (own_rows, own_sums) in enumerate(
            zip(rows.split(counts)[1:-1], sums.split(counts)[1:-1], strict=True)
        ):
            if counts[expert + 1]:
                stack.expert(expert)._dequantize_into(weights)
                torch.mm(own_rows, operand, out=own_sums)
    return torch.empty_like(sums).index_copy_(0, order, sums).view(*ids.shape, columns)


for _kernel in (_linear, _expert_block, _routed_linear, _dequantized_product):
    library.impl(_kernel.__name__.removeprefix("_"), _kernel, "CompositeExplicitAutograd")


def _with_columns(x: Tensor, blob: Tensor, descriptor: str, columns: int, *_: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], columns))


def _by_route(x: Tensor, ids: Tensor, weights: Tensor | None, blob: Tensor, _: str, outputs: int, *__: Any) -> Tensor:
    return x.new_empty((*(ids.shape if weights is None else ids.shape[:-1]), outputs))


torch.library.register_fake("nybble::routed_linear", _by_route, lib=library)
torch.library.register_fake("nybble::linear", _with_columns, lib=library)
torch.library.register_fake("nybble::dequantized_product", lambda x, _, *rest: _with_columns(x, *rest), lib=library)
torch.library.register_fake("nybble::expert_block", lambda x, *_: x.new_empty(x.shape), lib=library)
