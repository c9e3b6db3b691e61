"""An MLP's activation as part of its first product, which saves a kernel and keeps the second product overlapped."""

from __future__ import annotations

import contextlib
import functools
import weakref
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import Module
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul
from vllm.model_executor.layers.linear import LinearBase, MergedColumnParallelLinear

from nybble._packed import Gate

# The methods and schemes that hand a kernel's result on as it is. Others may rotate or round it.
_PLAIN = {
    "AutoAWQMarlinLinearMethod",
    "AutoGPTQLinearMethod",
    "CompressedTensorsLinearMethod",
    "CompressedTensorsW4A4Fp4",
    "CompressedTensorsW4A4Mxfp4",
    "CompressedTensorsW4A8Fp8",
    "CompressedTensorsW4A8Mxfp4",
    "CompressedTensorsW8A16Fp8",
    "CompressedTensorsW8A8Mxfp8",
    "CompressedTensorsWNA16",
    "ModelOptLinearMethod",
}

# A kernel is given only its layer.
_mlps: weakref.WeakKeyDictionary[Module, weakref.ref[Module]] = weakref.WeakKeyDictionary()


def note_parent(parent: Module, child: Module | None) -> None:
    if isinstance(child, MergedColumnParallelLinear):
        _mlps[child] = weakref.ref(parent)


def _gate_of(module: Module) -> Gate | None:
    if type(module) is GeluAndMul:
        return Gate(activation="gelu_tanh" if module.approximate == "tanh" else "gelu")
    return Gate() if type(module) is SiluAndMul else None


def _only_feeds(mlp: Module, layer: Any, activation: Module) -> bool:
    """Whether the layer's result goes to the activation, and nowhere else.

    The MLP runs with stand-ins for its parts, and the layer's gives an object that nothing else can use.
    """
    sums = object()
    activated = []

    def stand_in(module: Any, x: Tensor) -> Any:
        if module is activation:
            activated.append(x)
            return torch.empty(1, layer.output_size_per_partition // 2, device="meta")
        if not isinstance(module, LinearBase):
            return x.clone()
        y = sums if module is layer else x.new_empty(1, module.output_size)
        return (y, None) if module.return_bias else y

    with contextlib.ExitStack() as stack:
        for part in mlp.modules():
            if isinstance(part, LinearBase) or not any(part.children()):
                stack.enter_context(mock.patch.object(part, "forward", functools.partial(stand_in, part)))
        try:
            y = mlp.forward(torch.empty(1, layer.input_size, device="meta"))
        except Exception:
            return False
    return isinstance(y, Tensor) and len(activated) == 1 and activated[0] is sums


def take_activation(layer: Any) -> Gate | None:
    """If it gives a gate, the MLP no longer applies that itself."""
    mlp = _mlps[layer]() if layer in _mlps else None
    if mlp is None or layer.gather_output or layer.skip_bias_add:
        return None
    makers = {type(one).__name__ for one in (layer.quant_method, getattr(layer, "scheme", None)) if one is not None}
    if not makers <= _PLAIN or layer.output_sizes != [layer.output_size // 2] * 2:
        return None
    for name, child in mlp.named_modules():
        if (gate := _gate_of(child)) and _only_feeds(mlp, layer, child):
            mlp.set_submodule(name, torch.nn.Identity())
            return gate
    return None
