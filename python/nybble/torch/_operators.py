"""The registered operators. A packed matrix is two arguments: its blob as a tensor, and its descriptor as text."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from nybble import _core
from nybble._packed import PackedMatrix, open_device
from nybble._products import ExpertLayer, expert_block, matmul

# torch.library.custom_op would add several microseconds to each call.
_library = torch.library.Library("nybble", "DEF")
_library.define(
    "linear(Tensor x, Tensor blob, str descriptor, int outputs, Tensor? bias, bool batch_invariant) -> Tensor"
)
_library.define("linear_backward(Tensor gradient, Tensor blob, str descriptor, int inputs) -> Tensor")
_library.define(
    "expert_block(Tensor x, Tensor ids, Tensor weights, Tensor gate_up, str gate_up_descriptor, Tensor? gate_up_bias, "
    "Tensor down, str down_descriptor, Tensor? down_bias, bool batch_invariant) -> Tensor"
)


# These own nothing, so an entry is right for whichever blob has its address now.
@functools.lru_cache(maxsize=4096)
def _attach_at(descriptor: str, device: int, address: int, size: int) -> PackedMatrix:
    return PackedMatrix(_core.attach(open_device(device), bytes.fromhex(descriptor), (address, size)), device, None)


def attach(blob: Tensor, descriptor: str) -> PackedMatrix:
    """Valid while the blob lives."""
    if not (blob.is_cuda or blob.is_cpu) or blob.dtype != torch.uint8 or not blob.is_contiguous():
        raise ValueError(f"the packed weights are {blob.dtype} on {blob.device}; they must be bytes on the CPU or CUDA")
    return _attach_at(descriptor, blob.get_device(), blob.data_ptr(), blob.numel())


def _linear(
    x: Tensor, blob: Tensor, descriptor: str, outputs: int, bias: Tensor | None, batch_invariant: bool
) -> Tensor:
    return matmul(x, attach(blob, descriptor), bias=bias, batch_invariant=batch_invariant)


# The kernels sum along K, so the gradient takes one layer's weights dequantized for a moment.
def _linear_backward(gradient: Tensor, blob: Tensor, descriptor: str, inputs: int) -> Tensor:
    w = attach(blob, descriptor)
    if w.outputs != w.n:
        raise NotImplementedError("a layer with a fused gate has no gradient; to train, keep gate and up apart")
    with torch.autocast(gradient.device.type, enabled=False):
        return torch.matmul(gradient, w.dequantize(gradient.dtype))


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
    batch_invariant: bool,
) -> Tensor:
    layer = ExpertLayer(
        attach(gate_up, gate_up_descriptor),
        attach(down, down_descriptor),
        gate_up_bias=gate_up_bias,
        down_bias=down_bias,
    )
    if layer.down.outputs != layer.gate_up.k:
        raise ValueError(f"the experts take {layer.gate_up.k} inputs and give {layer.down.outputs}; they must agree")
    return expert_block(x, layer, ids, weights, batch_invariant=batch_invariant)


for _name, _kernel in (("linear", _linear), ("linear_backward", _linear_backward), ("expert_block", _expert_block)):
    _library.impl(_name, _kernel, "CompositeExplicitAutograd")


def _with_columns(x: Tensor, blob: Tensor, descriptor: str, columns: int, *_: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], columns))


torch.library.register_fake("nybble::linear", _with_columns, lib=_library)
torch.library.register_fake("nybble::linear_backward", _with_columns, lib=_library)
torch.library.register_fake("nybble::expert_block", lambda x, *_: x.new_empty(x.shape), lib=_library)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, blob, ctx.descriptor, _, bias, _ = inputs
    ctx.inputs = x.shape[-1]
    ctx.bias_type = None if bias is None else bias.dtype
    ctx.save_for_backward(blob)


def _differentiate(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    of_x = torch.ops.nybble.linear_backward(gradient, *ctx.saved_tensors, ctx.descriptor, ctx.inputs)
    of_bias = None
    if ctx.needs_input_grad[4]:
        of_bias = gradient.reshape(-1, gradient.shape[-1]).sum(0, dtype=torch.float32).to(ctx.bias_type)
    return of_x, None, None, None, of_bias, None


torch.library.register_autograd("nybble::linear", _differentiate, setup_context=_remember, lib=_library)

# Raising from an operator lets a model be compiled with gradients enabled, and fail only if it is trained.
_library.define("no_gradient(Tensor gradient) -> Tensor")


def _no_gradient(gradient: Tensor) -> Tensor:
    raise NotImplementedError("nybble's experts have no gradient, so nothing before them can be trained")


_library.impl("no_gradient", _no_gradient, "CompositeExplicitAutograd")
torch.library.register_fake("nybble::no_gradient", lambda gradient: gradient.new_empty(gradient.shape), lib=_library)
torch.library.register_autograd(
    "nybble::expert_block", lambda _, gradient: (torch.ops.nybble.no_gradient(gradient), *[None] * 9), lib=_library
)
