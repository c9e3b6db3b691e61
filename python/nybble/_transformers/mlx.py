"""Undoes what mlx-lm and mlx-vlm change as they convert a model."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from nybble._transformers.files import Files, Stored
from nybble._transformers.probing import adds_one_to_its_weight

_PREFIXES = {
    "language_model.model.": ("model.language_model.", "model."),
    "language_model.": ("",),
    "vision_tower.": ("model.visual.", "model.vision_tower."),
}
_CONVOLUTIONS = (torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)

# A norm that multiplies by 1 + weight is stored with the 1 added for some architectures, and without it for others.
_WITH_ONE_ADDED = ("qwen3_next", "qwen3_5")
_AS_THEY_WERE = ("gemma", "recurrent_gemma", "nemotron")


def original_keys(key: str) -> Iterator[str]:
    for prefix, originals in _PREFIXES.items():
        if key.startswith(prefix):
            yield from (original + key.removeprefix(prefix) for original in originals)


def restore(stored: Stored, module: Any, model: Any, files: Files) -> Stored:
    """`module` is the one that takes the tensor."""
    if stored.layer is not None or not stored.key.endswith(".weight"):
        return stored
    if isinstance(module, (*_CONVOLUTIONS, Conv1D)):
        # The inputs come last.
        axis = 0 if isinstance(module, Conv1D) else 1
        shape = (*stored.shape[:axis], stored.shape[-1], *stored.shape[axis:-1])
        if shape == module.weight.shape:
            return Stored(stored.key, shape, lambda: stored.read().movedim(-1, axis), is_plain=False)
    if len(stored.shape) == 1 and adds_one_to_its_weight(module) and _has_one_added(stored, model, files):
        return dataclasses.replace(stored, read=lambda: stored.read().float() - 1, is_plain=False)
    return stored


def _has_one_added(norm: Stored, model: Any, files: Files) -> bool:
    kind = model.config.get_text_config().model_type
    if kind.startswith(_WITH_ONE_ADDED):
        # MLX itself tells by this whether it has converted a file.
        return all(one.shape[-1] == 1 for key, one in files.tensors.items() if key.endswith("conv1d.weight"))
    if kind.startswith(_AS_THEY_WERE):
        return False
    raise NotImplementedError(f"MLX may have added 1 to {norm.key!r}, and for {kind} nybble cannot tell")
