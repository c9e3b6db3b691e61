"""Derivatives and batching of the operators. A product is linear in x, so each of these is another product."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from nybble.torch._operators import library


def is_transformed() -> bool:
    """Whether x may carry a tangent, or torch.func is at work. An operator has no rule for either."""
    if forward_ad._current_level >= 0:
        return True
    return not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active()


class _Linear(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Any:
        return torch.ops.nybble.linear(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, blob, ctx.descriptor, ctx.outputs, bias, *ctx.options = inputs
        ctx.inputs = x.shape[-1]
        ctx.bias_type = None if bias is None else bias.dtype
        ctx.save_for_backward(blob)
        ctx.save_for_forward(blob)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        of_x = _LinearBackward.apply(gradient, *ctx.saved_tensors, ctx.descriptor, ctx.inputs)
        of_bias = None
        if ctx.needs_input_grad[4]:
            of_bias = gradient.reshape(-1, gradient.shape[-1]).sum(0, dtype=torch.float32).to(ctx.bias_type)
        return of_x, None, None, None, of_bias, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        of_x, _, _, _, of_bias, *_ = tangents
        return _Linear.apply(of_x, *ctx.saved_tensors, ctx.descriptor, ctx.outputs, of_bias, *ctx.options)


class _LinearBackward(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Any:
        return torch.ops.nybble.linear_backward(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        gradient, blob, ctx.descriptor, ctx.inputs = inputs
        ctx.outputs = gradient.shape[-1]
        ctx.save_for_backward(blob)
        ctx.save_for_forward(blob)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        of_gradient = _Linear.apply(gradient, *ctx.saved_tensors, ctx.descriptor, ctx.outputs, None, False, "int16")
        return of_gradient, None, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return _LinearBackward.apply(tangents[0], *ctx.saved_tensors, ctx.descriptor, ctx.inputs)


class _NotLinear(torch.autograd.Function):
    """An operator that ends in a gate, and so has no derivative here. It may still run beside what has."""

    generate_vmap_rule = True

    @staticmethod
    def forward(operator: Any, *arguments: Any) -> Any:
        return operator(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *derivatives: Any) -> Any:
        raise NotImplementedError("nybble's experts and fused gates have no derivative")

    jvp = backward


# The compiler would trace through these functions, and lose their rules for tangents.
@torch._disable_dynamo  # type: ignore[attr-defined, untyped-decorator]
def transformed_linear(is_gated: bool, *arguments: Any) -> Any:
    return _NotLinear.apply(torch.ops.nybble.linear, *arguments) if is_gated else _Linear.apply(*arguments)


@torch._disable_dynamo  # type: ignore[attr-defined, untyped-decorator]
def transformed_experts(operator: Any, *arguments: Any) -> Any:
    return _NotLinear.apply(operator, *arguments)


for _name, _rules in (("nybble::linear", _Linear), ("nybble::linear_backward", _LinearBackward)):
    torch.library.register_autograd(_name, _rules.backward, setup_context=_rules.setup_context, lib=library)

# Raising from an operator lets a model be compiled with gradients enabled, and fail only if it is trained.
library.define("no_gradient(Tensor gradient) -> Tensor")


def _no_gradient(gradient: Tensor) -> Tensor:
    raise NotImplementedError("nybble's experts have no gradient, so nothing before them can be trained")


library.impl("no_gradient", _no_gradient, "CompositeExplicitAutograd")
torch.library.register_fake("nybble::no_gradient", lambda gradient: gradient.new_empty(gradient.shape), lib=library)


def _note_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.shape, ctx.others = inputs[0].shape, len(inputs) - 1


def _experts_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return torch.ops.nybble.no_gradient(gradient.sum().expand(ctx.shape)), *[None] * ctx.others


for _name in ("nybble::expert_block", "nybble::routed_linear"):
    torch.library.register_autograd(_name, _experts_backward, setup_context=_note_inputs, lib=library)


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
_register_vmap("linear_backward", 1)
_register_vmap("expert_block", 3)
_register_vmap("routed_linear", 3)
