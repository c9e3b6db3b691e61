"""Fast multiplication of activations by 4-bit weights.

Only NumPy is needed. The parts for torch, ONNX and transformers import those packages when first used.
"""

import importlib
from typing import TYPE_CHECKING, Any

from nybble._checkpoint import Checkpoint, Entry
from nybble._core import version as __version__
from nybble._matrix import Arrays, QuantizedMatrix, join, quantize
from nybble._norm import rms_norm
from nybble._packed import Gate, PackedMatrix, pack, pack_experts
from nybble._products import ExpertLayer, expert_block, matmul, routed_matmul

if TYPE_CHECKING:
    from nybble import onnx as onnx
    from nybble import torch as torch
    from nybble._transformers import NybbleConfig as NybbleConfig
    from nybble._transformers import from_pretrained as from_pretrained
    from nybble._transformers import register as register

__all__ = [
    "Arrays",
    "Checkpoint",
    "Entry",
    "ExpertLayer",
    "Gate",
    "PackedMatrix",
    "QuantizedMatrix",
    "__version__",
    "expert_block",
    "join",
    "matmul",
    "pack",
    "pack_experts",
    "quantize",
    "rms_norm",
    "routed_matmul",
]


def __getattr__(name: str) -> Any:
    if name in ("NybbleConfig", "from_pretrained", "register"):
        return getattr(importlib.import_module("nybble._transformers"), name)
    if name in ("onnx", "torch"):
        return importlib.import_module(f"nybble.{name}")
    raise AttributeError(f"module 'nybble' has no attribute {name!r}")
