"""Makes `save_pretrained` write a compressed-tensors model, or say why it cannot."""

from __future__ import annotations

from collections import defaultdict
from functools import partial
from typing import Any

import torch

from nybble._models.fusing import GatedMLP, Part
from nybble.torch._module import PackedModule

_STANDARD = {"weight_packed", "weight_scale", "weight_shape", "weight_zero_point", "weight_g_idx"}


def prepare_for_saving(model: Any) -> None:
    if any(isinstance(module, PackedModule) for module in model.modules()):
        model._weight_conversions = []  # or the tensors would get their old names back
        model.save_pretrained = partial(_save, model)


def _save(model: Any, *arguments: Any, **options: Any) -> Any:
    model.config.quantization_config = _describe(model)
    return type(model).save_pretrained(model, *arguments, **options)


def _describe(model: torch.nn.Module) -> dict[str, Any]:
    targets: dict[tuple[int, bool, bool], list[str]] = defaultdict(list)
    ignored = []
    for name, module in model.named_modules():
        if isinstance(module, (GatedMLP, Part)):
            raise NotImplementedError(f"{name} is fused, which no checkpoint can say; load with fuse=False to save")
        if isinstance(module, PackedModule):
            saved = module._tensors()
            if not saved.keys() <= _STANDARD:
                raise NotImplementedError(
                    f"{name} is not in whole groups with integer zero points; save the state_dict"
                )
            group_size = -(-module.packed().k // saved["weight_scale"].shape[-1])
            targets[group_size, "weight_zero_point" in saved, "weight_g_idx" in saved].append(name)
        elif isinstance(module, torch.nn.Linear):
            ignored.append(name)
    groups = {}
    for index, ((group_size, has_zeros, has_index), names) in enumerate(targets.items()):
        weights = {
            "num_bits": 4,
            "type": "int",
            "strategy": "group",
            "group_size": group_size,
            "symmetric": not has_zeros,
        }
        groups[f"group_{index}"] = {"targets": names, "weights": weights | ({"actorder": "group"} if has_index else {})}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": ignored,
    }
