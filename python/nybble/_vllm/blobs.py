"""Packed matrices in the place of the parameters that they were made from."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from nybble._matrix import QuantizedMatrix
from nybble._packed import Gate, pack_experts
from nybble.torch._blobs import mark_unchanged

_ALIGNMENT = 256

# Of every layer that this process has packed. A descriptor depends on the weights, and on nybble's build.
packings = hashlib.sha256()


class Blob:
    """The parameter of the codes holds the blob, and the others become empty. Reloading and LoRA need their names."""

    def __init__(self) -> None:
        self.descriptor = ""
        self._offsets: list[int] = []

    def pack(self, matrices: Sequence[QuantizedMatrix], gate: Gate | None, parameters: Sequence[Tensor]) -> None:
        codes, *spent = parameters
        with torch.inference_mode(False):
            packed = pack_experts(matrices, codes.device, gate=gate)
            self._adopt(packed._handle.descriptor().hex())
            blob = torch.as_tensor(packed._blob, device=codes.device)
            if hasattr(codes, "_ckpt"):
                self._share_storage(blob, parameters)
            else:
                codes.data = blob
                for parameter in spent:
                    parameter.data = parameter.data.new_empty(0)
        vars(codes).pop("_vllm_is_uva_offloaded", None)  # it is on the GPU now, and vLLM offloads it only without this
        mark_unchanged(codes, self.descriptor)

    def _adopt(self, descriptor: str) -> None:
        """Compiled models and CUDA graphs have the descriptor built in."""
        if self.descriptor not in ("", descriptor):
            raise ValueError(
                "the reloaded weights pack otherwise than those that vLLM started with; restart it with them"
            )
        if not self.descriptor:
            packings.update(descriptor.encode())
        self.descriptor = descriptor

    def _share_storage(self, blob: Tensor, parameters: Sequence[Tensor]) -> None:
        """vLLM reloads a parameter with `_ckpt` into its own storage. So each keeps a place in that of the blob."""
        codes, *spent = parameters
        if self._offsets:
            room = blob.new_empty(0).set_(codes.untyped_storage())
        else:
            sizes = (-(-one.untyped_storage().nbytes() // _ALIGNMENT) * _ALIGNMENT for one in parameters)
            self._offsets = list(itertools.accumulate(sizes))
            room = blob.new_empty(max(len(blob), self._offsets[-1]))
        codes.data = room[: len(blob)].copy_(blob)
        for parameter, offset in zip(spent, self._offsets, strict=False):
            parameter.data = room[offset:offset].view(parameter.dtype)
        if room.is_cuda:
            torch.cuda.synchronize(room.device)  # before the blob is declared unchanged
