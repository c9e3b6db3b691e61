"""Merging PEFT's adapters into packed layers. PEFT would add to the blob, so it gets a dense layer for a moment.

A merged layer has 8 bits. An adapter usually moves a weight by less than a step of 4 bits, so those would erase it.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from nybble._matrix import QuantizedMatrix, quantize
from nybble._transformers import checks
from nybble.torch import Linear

_GROUP_SIZE = 32


@contextlib.contextmanager
def _dense_base(layer: Any) -> Iterator[Any]:
    packed = layer.base_layer
    if packed.gate is not None:
        raise NotImplementedError("an adapter that follows a fused gate cannot be merged; train it with fuse=False")
    dense = torch.nn.Linear(packed.in_features, packed.out_features, bias=False, device="meta")
    dense.weight, dense.bias = torch.nn.Parameter(packed.dequantize(), requires_grad=False), packed.bias
    layer._modules["base_layer"] = dense
    try:
        yield dense
    finally:
        layer._modules["base_layer"] = packed


def _round(merged: Tensor, before: Tensor) -> QuantizedMatrix:
    """Rounding erases a change that is far less than a step. With a step of noise, it keeps any change on average."""
    largest = torch.nn.functional.max_pool1d(merged.abs(), _GROUP_SIZE, ceil_mode=True)
    steps = largest.repeat_interleave(_GROUP_SIZE, 1)[:, : merged.shape[1]] / 128
    is_small = bool((merged - before).norm() < steps.norm())
    if is_small:
        generator = torch.Generator(merged.device).manual_seed(0)
        merged = merged + steps * torch.empty_like(merged).uniform_(-0.5, 0.5, generator=generator)
    # A search would find the scales that fit the weights as they were.
    return quantize(merged, code_bits=8, group_size=_GROUP_SIZE, search_scales=not is_small)


def _report(merged: Tensor, rounded: Tensor) -> None:
    """In whole percent, so that layers share a warning."""
    percent = math.ceil(100 * float((rounded - merged).norm() / merged.norm()))
    checks.warn(
        f"merged layers are rounded to 8 bits, which keeps the adapter's change and adds noise of up to {percent}% of "
        "the weights; for no rounding, leave the adapter unmerged, or name its layers in ignore"
    )


def _merge(theirs: Any, layer: Any, *arguments: Any, **options: Any) -> None:
    with _dense_base(layer) as dense:
        theirs(layer, *arguments, **options)
    packed = layer.base_layer
    before = packed.dequantize()
    if torch.equal(dense.weight, before):
        return
    matrix = _round(dense.weight, before)
    vars(layer).setdefault("_before_merging", packed._unpack())
    packed._pack([matrix], packed.weight.device)
    _report(dense.weight, packed.dequantize())


def _unmerge(theirs: Any, layer: Any) -> None:
    with _dense_base(layer):
        theirs(layer)
    if matrices := vars(layer).pop("_before_merging", None):
        layer.base_layer._pack(matrices, layer.base_layer.weight.device)


@functools.cache
def extend_layer(kind: type) -> None:
    def wrap(theirs: Any, ours: Any) -> Any:
        @functools.wraps(theirs)
        def method(layer: Any, *arguments: Any, **options: Any) -> Any:
            if isinstance(layer.base_layer, Linear):
                return ours(theirs, layer, *arguments, **options)
            return theirs(layer, *arguments, **options)

        return method

    for name, ours in (("merge", _merge), ("unmerge", _unmerge)):
        setattr(kind, name, wrap(getattr(kind, name), ours))
