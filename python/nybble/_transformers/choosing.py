"""Which modules may become nybble's, which of them are quantized as a 16-bit model loads, and how."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from nybble._transformers.experts import stacks_of
from nybble._transformers.probing import is_plain_product
from nybble._transformers.weight_reads import layers_with_read_weights

_SMALLEST_GROUP = 32
_FEW_OUTPUTS = 64
_HEADS = {"lm_head", "output_layer", "head", "score", "classifier"}
_ROUTERS = {"gate", "router", "shared_expert_gate"}


def replaceable_modules(model: Any, ignored: Sequence[str]) -> dict[str, list[str]]:
    """By name, with the names of the weights that would be packed."""
    read = layers_with_read_weights(model)
    uses = Counter(id(one) for _, one in model.named_parameters(remove_duplicate=False))
    tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
    found = {}
    for name, module in model.named_modules():
        leaves = stacks_of(module) or (("weight",) if name not in read and is_plain_product(module) else ())
        weights = [f"{name}.{leaf}" for leaf in leaves]
        is_shared = tied.intersection(weights) or any(uses[id(getattr(module, leaf))] > 1 for leaf in leaves)
        is_ignored = any(text in one.removesuffix(".weight") for text in ignored for one in weights)
        if weights and not is_shared and not is_ignored:
            found[name] = weights
    return found


def is_worth_quantizing(model: Any, name: str, inputs: Iterable[int], options: Mapping[str, Any]) -> bool:
    """`inputs` has the K of each of the module's weights. Other readers take only whole groups."""
    group_size = options.get("group_size", _SMALLEST_GROUP)
    if group_size > 0 and any(k % math.gcd(group_size, _SMALLEST_GROUP) for k in inputs):
        return False
    precise = (*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ()))
    if any(re.search(rf"(^|\.){pattern.replace('*', '.*')}(\.|$)", f"{name}.weight") for pattern in precise):
        return False
    return bool(stacks_of(model.get_submodule(name))) or not is_head_or_router(model, name)


def complete_options(given: Mapping[str, Any], inputs: Iterable[int], has_experts: bool) -> dict[str, Any]:
    """The options of `nybble.quantize`. transformers reopens only one size of group, and no experts' zero points."""
    options = {"group_size": _SMALLEST_GROUP, "zero_points": "group_size" not in given and not has_experts, **given}
    if options["group_size"] > 0 and options["group_size"] % _SMALLEST_GROUP == 0:
        options["group_size"] = math.gcd(options["group_size"], *inputs)
    return options


def is_head_or_router(model: Any, name: str) -> bool:
    """Small gates count too. All of these decide much."""
    layer = model.get_submodule(name)
    path = name.split(".")
    if _HEADS & {*path[-2:]} or layer is model.get_output_embeddings():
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
