"""Blobs as tensors, which torch may move, copy and write to."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from nybble import _core
from nybble._packed import PackedMatrix, open_device

_MARK = "_nybble_unchanged"


def mark_unchanged(blob: Tensor, descriptor: str) -> None:
    """For a blob that nothing is still writing. Its products may then read it before earlier kernels have ended.

    The mark lapses when the tensor gets other memory, or torch counts a write to it. An inference tensor has no count.
    """
    if not blob.is_inference():
        setattr(blob, _MARK, (blob.data_ptr(), blob._version, descriptor))


def marked_descriptor(blob: Tensor) -> str | None:
    """None unless the blob is as it was when it was marked."""
    mark: tuple[int, int, str] | None = getattr(blob, _MARK, None)
    return mark[2] if mark is not None and mark[0] == blob.data_ptr() and mark[1] == blob._version else None


# These own nothing, so an entry is right for whichever blob has its address now.
@functools.lru_cache(maxsize=4096)
def _attach_at(descriptor: str, device: int, address: int, size: int, unchanged: bool) -> PackedMatrix:
    handle = _core.attach(open_device(device), bytes.fromhex(descriptor), (address, size))
    return PackedMatrix(handle, device, None, unchanged)


def attach(blob: Tensor, descriptor: str) -> PackedMatrix:
    """For one use, now."""
    if not (blob.is_cuda or blob.is_cpu) or blob.dtype != torch.uint8 or not blob.is_contiguous():
        raise ValueError(f"the packed weights are {blob.dtype} on {blob.device}; they must be bytes on the CPU or CUDA")
    own = marked_descriptor(blob)
    if own is not None and own != descriptor:
        raise ValueError(
            "the packed weights have another descriptor than this call; they are another layer's, or a compiled graph "
            "or its cache was made for earlier weights"
        )
    return _attach_at(descriptor, blob.get_device(), blob.data_ptr(), blob.numel(), own is not None)
