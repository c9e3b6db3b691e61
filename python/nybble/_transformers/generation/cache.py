"""Keys and values at fixed addresses, which a graph needs.

The caller's cache stays an ordinary `DynamicCache`, whose tensors become views of ours. So it can be cropped,
reordered, returned and used again, and any step can run without the graph.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

_LEAST_GROWTH = 512
_ALIGNMENT = 64  # positions


def is_ordinary(cache: Any) -> bool:
    if type(cache) is not DynamicCache or cache.offloading:
        return False
    return all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) or _is_dummy(layer) for layer in cache.layers)


def _is_dummy(layer: Any) -> bool:
    """It stands for a layer that takes another's keys."""
    return type(layer).__name__ == "DummyLayer"


def span_of(length: int) -> range:
    """The lengths that share a graph with this one. A cache grows by a quarter at most, once it is long."""
    growth = max(_LEAST_GROWTH, 1 << length.bit_length() >> 3)
    return range(first := length // growth * growth, first + growth)


def _lies_at(view: Tensor, whole: Tensor, position: int) -> bool:
    return view.data_ptr() == whole.data_ptr() + position * whole.stride(2) * whole.itemsize


class _FixedLayer(DynamicLayer):  # type: ignore[misc]
    """It holds the positions from `first` to the end of the span. A sliding window needs no earlier ones."""

    is_compileable = True  # so that transformers makes a mask for it
    keys: Tensor
    values: Tensor

    def __init__(self, theirs: Any, span: range, length: Tensor) -> None:
        super().__init__()
        self.is_sliding = theirs.is_sliding
        self.first = max(0, span.start - theirs.sliding_window) // _ALIGNMENT * _ALIGNMENT if self.is_sliding else 0
        self.keys, self.values = (
            one.new_empty(*one.shape[:2], span.stop - self.first, one.shape[3]) for one in (theirs.keys, theirs.values)
        )
        self.is_initialized = True
        self._length = length

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        slot = (self._length - self.first if self.first else self._length)[None]
        return self.keys.index_copy_(2, slot, keys), self.values.index_copy_(2, slot, values)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.keys.shape[2], self.first

    def get_seq_length(self) -> Tensor:
        return self._length

    def is_viewed_by(self, theirs: Any, length: int) -> bool:
        if theirs.keys is self._shown[0] and theirs.values is self._shown[1]:  # the GPU waits while this is checked
            return True
        start = length - theirs.keys.shape[2] - self.first
        return _lies_at(theirs.keys, self.keys, start) and _lies_at(theirs.values, self.values, start)

    def take_over(self, theirs: Any, length: int) -> None:
        """The rest becomes zeros, since a mask does not hide a NaN."""
        end = length - self.first
        kept = min(theirs.keys.shape[2], end)
        for ours, given in ((self.keys, theirs.keys), (self.values, theirs.values)):
            ours[:, :, end - kept : end] = given[:, :, given.shape[2] - kept :]
            ours[:, :, : end - kept] = ours[:, :, end:] = 0
        self.show(theirs, length, kept)

    def show(self, theirs: Any, length: int, kept: int) -> None:
        start = length - self.first - kept
        self._shown = self.keys.narrow(2, start, kept), self.values.narrow(2, start, kept)
        theirs.keys, theirs.values = self._shown


class FixedCache(Cache):  # type: ignore[misc]
    def __init__(self, cache: Any, span: range) -> None:
        self._length = torch.zeros((), dtype=torch.long, device=cache.layers[0].keys.device)
        super().__init__(layers=[])
        self._own: dict[int, _FixedLayer] = {}
        length = cache.get_seq_length()
        for index, theirs in enumerate(cache.layers):  # one at a time, so that each frees its earlier memory
            if not _is_dummy(theirs):
                if theirs.get_seq_length() != length:
                    raise NotImplementedError("the layers of its cache differ in length")
                self._own[index] = _FixedLayer(theirs, span, self._length)
                self._own[index].take_over(theirs, length)
            self.layers.append(self._own.get(index, theirs))

    @property
    def nbytes(self) -> int:
        return sum(layer.keys.nbytes + layer.values.nbytes for layer in self._own.values())

    def _pairs(self, cache: Any) -> list[tuple[_FixedLayer, Any]]:
        return [(ours, cache.layers[index]) for index, ours in self._own.items()]

    def before_step(self, cache: Any, length: int) -> None:
        self._length.fill_(length)
        for ours, theirs in self._pairs(cache):
            if not ours.is_viewed_by(theirs, length):
                ours.take_over(theirs, length)

    def after_step(self, cache: Any, length: int) -> None:
        """Does to the caller's cache what its own `update` would have."""
        for ours, theirs in self._pairs(cache):
            kept = theirs.keys.shape[2] + 1
            if theirs.is_sliding:
                theirs.cumulative_length += 1
                kept = kept if theirs.record_past else min(kept, theirs.sliding_window - 1)
            ours.show(theirs, length + 1, kept)

    def release(self, cache: Any) -> None:
        """Gives the caller's cache memory of its own, so that ours can serve the next call."""
        for ours, theirs in self._pairs(cache):
            if theirs.keys is not None and theirs.keys.untyped_storage().data_ptr() == ours.keys.data_ptr():
                theirs.keys, theirs.values = theirs.keys.clone(), theirs.values.clone()
