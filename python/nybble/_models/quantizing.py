"""Which layers of a 16-bit model are quantized as it loads, and how."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch

_SMALLEST_GROUP = 32
_FEW_OUTPUTS = 64
_HEADS = {"lm_head", "output_layer", "head", "score", "classifier"}
_ROUTERS = {"gate", "router", "shared_expert_gate"}


def complete_options(given: Mapping[str, Any], inputs: Iterable[int]) -> dict[str, Any]:
    """The options of `nybble.quantize` for layers with these K. Other readers take only whole groups of one size."""
    options = {"group_size": _SMALLEST_GROUP, "zero_points": "group_size" not in given, **given}
    if options["group_size"] > 0 and options["group_size"] % _SMALLEST_GROUP == 0:
        options["group_size"] = math.gcd(options["group_size"], *(k for k in inputs if k % _SMALLEST_GROUP == 0))
    return options


def is_head_or_router(model: Any, name: str) -> bool:
    """Small gates count too. All of these decide much."""
    layer = model.get_submodule(name)
    path = name.split(".")
    if (
        _HEADS & {*path[-2:]}
        or layer is model.get_output_embeddings()
        or f"{name}.weight" in model.all_tied_weights_keys
    ):
        return True
    outputs, inputs = layer.weight.shape
    if _ROUTERS & {*path} or (outputs < _FEW_OUTPUTS and 32 * outputs <= inputs):
        return True
    # A router has an output for each of the experts beside it, or beside the module that it is alone in.
    owner = name.rpartition(".")[0]
    is_alone = sum(isinstance(one, torch.nn.Linear) for one in model.get_submodule(owner).children()) == 1
    blocks = [owner, owner.rpartition(".")[0]] if is_alone else [owner]
    return any(
        stack.ndim == 3 and len(stack) == outputs and stack.shape[-1] >= _SMALLEST_GROUP
        for block in blocks
        for sibling in model.get_submodule(block).children()
        for stack in sibling.parameters(recurse=False)
    )
