"""Which layers of a 16-bit model are quantized as it loads, and how. The choices are those of `nybble quantize`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch

_SMALLEST_GROUP = 32
_HEADS_AND_ROUTERS = {"gate", "router", "shared_expert_gate", "lm_head", "output_layer", "head", "score", "classifier"}


def complete_options(given: Mapping[str, Any], inputs: Iterable[int]) -> dict[str, Any]:
    """The options of `nybble.quantize` for layers with these K. Other readers take only whole groups of one size."""
    options = {"group_size": _SMALLEST_GROUP, "zero_points": "group_size" not in given, **given}
    if options["group_size"] > 0 and options["group_size"] % _SMALLEST_GROUP == 0:
        options["group_size"] = math.gcd(options["group_size"], *(k for k in inputs if k % _SMALLEST_GROUP == 0))
    return options


def is_head_or_router(model: Any, name: str) -> bool:
    layer = model.get_submodule(name)
    if _HEADS_AND_ROUTERS & {*name.split(".")[-2:]} or layer is model.get_output_embeddings():
        return True
    if f"{name}.weight" in model.all_tied_weights_keys:
        return True
    # A router has an output for each of the experts beside it, or beside the module that it is alone in.
    owner = name.rpartition(".")[0]
    is_alone = sum(isinstance(one, torch.nn.Linear) for one in model.get_submodule(owner).children()) == 1
    blocks = [owner, owner.rpartition(".")[0]] if is_alone else [owner]
    return any(
        stack.ndim == 3 and len(stack) == len(layer.weight) and stack.shape[-1] >= _SMALLEST_GROUP
        for block in blocks
        for sibling in model.get_submodule(block).children()
        for stack in sibling.parameters(recurse=False)
    )
