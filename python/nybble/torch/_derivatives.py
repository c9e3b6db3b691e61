"""Derivatives and batching of the operators, as torch asks for them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from nybble.torch._gradients import Activated, Stack, dot, like_x, rows_of_pairs, through_weighted_sum, weighted
from nybble.torch._operators import library


def is_transformed() -> bool:
    """Whether x may carry a tangent, or torch.func is at work. An operator has no rule for either."""
    if forward_ad._current_level >= 0:
        return True
    return not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active()


_NO_TANGENT = "nybble's experts and fused gates have gradients, but no tangent for forward-mode differentiation"


def _padded(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
    return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))


class _Product(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Any:
        return torch.ops.nybble.dequantized_product(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, ids, blob, ctx.descriptor, ctx.columns, ctx.transposed = inputs
        ctx.inputs = x.shape[-1]
        ctx.save_for_backward(ids, blob)
        ctx.save_for_forward(ids, blob)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _padded(
            ctx, _Product.apply(gradient, *ctx.saved_tensors, ctx.descriptor, ctx.inputs, not ctx.transposed)
        )

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return _Product.apply(tangents[0], *ctx.saved_tensors, ctx.descriptor, ctx.columns, ctx.transposed)


class _Linear(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Any:
        return torch.ops.nybble.linear(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, blob, ctx.descriptor, ctx.outputs, bias, ctx.gate, *ctx.options = inputs
        ctx.inputs = x.shape[-1]
        saved = x if ctx.gate else None, blob, bias
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, blob, bias = ctx.saved_tensors
        w = Stack(_Product.apply, blob, ctx.descriptor, bias)
        if ctx.gate:
            gradient = Activated(ctx.gate, w.sums(x, Activated.sums_for(ctx.gate, ctx.outputs))).of_sums(gradient)
        of_bias = w.of_bias(gradient) if ctx.needs_input_grad[4] else None
        return _padded(ctx, w.of_x(gradient, ctx.inputs), None, None, None, of_bias)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        if ctx.gate:
            raise NotImplementedError(_NO_TANGENT)
        return _Linear.apply(
            tangents[0], ctx.saved_tensors[1], ctx.descriptor, ctx.outputs, tangents[4], "", *ctx.options
        )


class _Routed(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise NotImplementedError(_NO_TANGENT)


class _RoutedLinear(_Routed):
    @staticmethod
    def forward(*arguments: Any) -> Any:
        return torch.ops.nybble.routed_linear(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, ids, weights, blob, ctx.descriptor, _, bias, *_ = inputs
        ctx.save_for_backward(x, ids, weights, blob, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, ids, weights, blob, bias = ctx.saved_tensors
        w, gradient = Stack(_Product.apply, blob, ctx.descriptor, bias, ids), rows_of_pairs(gradient, ids)
        if weights is None:
            of_pairs, of_weights = w.of_x(gradient, x.shape[-1]), None
        else:
            of_pairs, of_weights = through_weighted_sum(gradient, rows_of_pairs(x, ids), weights, w)
        of_bias = None
        if ctx.needs_input_grad[6]:
            of_bias = w.of_bias(gradient if weights is None else weighted(gradient, weights))
        return _padded(ctx, like_x(of_pairs, x), None, of_weights, None, None, None, of_bias)


class _ExpertBlock(_Routed):
    @staticmethod
    def forward(*arguments: Any) -> Any:
        return torch.ops.nybble.expert_block(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.descriptors = inputs[4], inputs[7]
        ctx.intermediate, ctx.gate, ctx.weights_on_input = inputs[9:12]
        ctx.save_for_backward(*(inputs[index] for index in (0, 1, 2, 3, 5, 6, 8)))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, ids, weights, first_blob, first_bias, down_blob, down_bias = ctx.saved_tensors
        first = Stack(_Product.apply, first_blob, ctx.descriptors[0], first_bias, ids)
        down = Stack(_Product.apply, down_blob, ctx.descriptors[1], down_bias, ids)
        gradient, pairs = rows_of_pairs(gradient, ids), rows_of_pairs(x, ids)
        inputs = weighted(pairs, weights) if ctx.weights_on_input else pairs
        activated = Activated(ctx.gate, first.sums(inputs, Activated.sums_for(ctx.gate, ctx.intermediate)))
        if ctx.weights_on_input:
            of_sums = activated.of_sums(down.of_x(gradient, ctx.intermediate))
            of_inputs = first.of_x(of_sums, x.shape[-1])
            of_pairs, of_weights = weighted(of_inputs, weights), dot(of_inputs, pairs).to(weights.dtype)
        else:
            of_hidden, of_weights = through_weighted_sum(gradient, activated.hidden, weights, down)
            of_sums = activated.of_sums(of_hidden)
            of_pairs = first.of_x(of_sums, x.shape[-1])
        of_first_bias = first.of_bias(of_sums) if ctx.needs_input_grad[5] else None
        of_down_bias = None
        if ctx.needs_input_grad[8]:
            of_down_bias = down.of_bias(gradient if ctx.weights_on_input else weighted(gradient, weights))
        return _padded(ctx, like_x(of_pairs, x), None, of_weights, None, None, of_first_bias, None, None, of_down_bias)


_RULES: dict[str, Any] = {
    "linear": _Linear,
    "dequantized_product": _Product,
    "routed_linear": _RoutedLinear,
    "expert_block": _ExpertBlock,
}


# The compiler would trace through these functions, and lose their rules for tangents.
@torch._disable_dynamo  # type: ignore[attr-defined, untyped-decorator]
def _transformed(name: str, *arguments: Any) -> Any:
    return _RULES[name].apply(*arguments)


def call(name: str, *arguments: Any) -> Tensor:
    y: Tensor = _transformed(name, *arguments) if is_transformed() else getattr(torch.ops.nybble, name)(*arguments)
    return y


for _name, _rules in _RULES.items():
    torch.library.register_autograd(
        f"nybble::{_name}", _rules.backward, setup_context=_rules.setup_context, lib=library
    )


def _register_vmap(name: str, by_token: int) -> None:
    """The first arguments have a row for each token, and take any further dimension. The rest are the layer's."""
    operator = getattr(torch.ops.nybble, name)

    def batched(info: Any, dimensions: tuple[int | None, ...], *arguments: Any) -> tuple[Tensor, int]:
        if any(dimension is not None for dimension in dimensions[by_token:]):
            raise NotImplementedError("vmap can map over the inputs of nybble's layers, but not their weights or bias")
        rows = [
            None if one is None else one.expand(info.batch_size, *one.shape) if dim is None else one.movedim(dim, 0)
            for one, dim in zip(arguments[:by_token], dimensions, strict=False)
        ]
        return operator(*rows, *arguments[by_token:]), 0

    torch.library.register_vmap(f"nybble::{name}", batched, lib=library)


_register_vmap("linear", 1)
_register_vmap("dequantized_product", 2)
_register_vmap("expert_block", 3)
_register_vmap("routed_linear", 3)
