"""A model as compressed-tensors, and whether transformers could open that."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    PrefixChange,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)

from nybble._transformers.experts import Llama4Experts
from nybble._transformers.fusing import Fused
from nybble.torch import _saving
from nybble.torch._module import PackedModule

_STANDARD = {"weight_packed", "weight_scale", "weight_shape", "weight_zero_point", "weight_g_idx"}
_EXPERT_NAMES = {
    "gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")),
    "up_proj": (("up_proj",),),
    "down_proj": (("down_proj",), ("w2",)),
}


class CannotReopen(Exception):
    """With the reason."""


class _Scheme(NamedTuple):
    group_size: int  # 0 for the whole row
    has_zeros: bool
    has_index: bool
    bits: int

    def weights(self) -> dict[str, Any]:
        grouping = {"strategy": "group", "group_size": self.group_size} if self.group_size else {"strategy": "channel"}
        order = {"actorder": "group"} if self.has_index else {}
        return {"num_bits": self.bits, "type": "int", "symmetric": not self.has_zeros, **grouping, **order}


def packed_modules(model: Any) -> dict[str, PackedModule]:
    return {name: module for name, module in model.named_modules() if isinstance(module, PackedModule)}


def conversions_of(model: Any) -> list[Any]:
    """Those that transformers undoes as it saves a new model."""
    return [one for one in get_model_conversion_mapping(model, add_legacy=False) if not isinstance(one, PrefixChange)]


def _schemes(model: Any, tensors: dict[str, Tensor]) -> dict[_Scheme, list[str]]:
    for name, module in model.named_modules():
        if isinstance(module, Fused):
            raise NotImplementedError(f"{name} is fused, which no checkpoint can say; load with fuse=False to save")
        if name.endswith(".base_layer"):
            raise NotImplementedError(f"{name} lies in an adapter; save through PEFT's model, or unload the adapter")
    packed = packed_modules(model)
    groups = {name: tensors[f"{name}.weight_scale"].shape[-1] for name in packed}
    schemes = defaultdict(list)
    for name, module in packed.items():
        parts = {part for part in _saving.NAMES if f"{name}.{part}" in tensors}
        if not parts <= _STANDARD:
            raise NotImplementedError(f"{name} is not 4- or 8-bit integers in whole groups; save the state_dict")
        group_size = -(-module._shape[-1] // groups[name]) if max(groups.values()) > 1 else 0
        bits = _saving.implied_bits(module._shape[-1], tensors[f"{name}.weight_packed"].shape[-1])
        schemes[_Scheme(group_size, "weight_zero_point" in parts, "weight_g_idx" in parts, bits)].append(name)
    return schemes


def _ordinary_layers(model: Any) -> list[str]:
    modules = model.named_modules(remove_duplicate=False)
    return [name for name, one in modules if isinstance(one, torch.nn.Linear) and not isinstance(one, PackedModule)]


def _config(targets: dict[_Scheme, list[str]], ignored: list[str]) -> dict[str, Any]:
    groups = [{"targets": names, "weights": scheme.weights()} for scheme, names in targets.items()]
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": ignored,
    }


def describe(model: Any, tensors: dict[str, Tensor]) -> dict[str, Any]:
    """The quantization_config for the model's own state_dict."""
    return _config(_schemes(model, tensors), _ordinary_layers(model))


def for_transformers_itself(
    model: Any, tensors: dict[str, Tensor], dtype: torch.dtype
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors and the quantization_config in the one form that transformers reads rightly."""
    scheme, *others = _schemes(model, tensors)
    if others or scheme.has_index:
        raise CannotReopen("its layers have act-order, or differ in their widths, groups or zero points")
    if getattr(model.config, "nybble_added_biases", False):
        raise CannotReopen("its layers have biases that the model lacks")
    names, packed = _Names(model), packed_modules(model)
    saved = {}
    for key, tensor in tensors.items():
        stem, _, leaf = key.rpartition(".")
        module = packed.get(stem)
        if module is not None and leaf == "weight_scale" and dtype == torch.float32:
            tensor = tensor.float()  # transformers rounds the weights to their scales' type
        if module is None or (leaf == "bias" and not module._is_stack):
            saved[names.of_tensor(key)] = tensor
        elif module._is_stack:
            if leaf in ("bias", "weight_zero_point"):
                raise CannotReopen("its experts have zero points or biases")
            saved |= _cut_stack(names.of_experts(stem, len(tensor)), leaf, tensor)
        elif module.replaces_transposed:
            raise CannotReopen(f"{stem} is a Conv1D")
        else:
            saved[f"{names.of_layer(stem)}.{leaf}"] = tensor
    ordinary = _ordinary_layers(model)
    ignored = dict.fromkeys([*ordinary, *(names.original(f"{one}.weight").removesuffix(".weight") for one in ordinary)])
    # Many models' own code fails on a packed layer, so transformers is to unpack each one as it reads it.
    return saved, _config({scheme: ["Linear"]}, list(ignored)) | {"dequantize": True}


def _cut_stack(experts: list[list[str]], leaf: str, stack: Tensor) -> dict[str, Tensor]:
    cut: dict[str, Tensor] = {}
    for layers, whole in zip(experts, stack, strict=True):
        count = len(layers)
        parts = (
            [whole // whole.new_tensor([count, 1]) for _ in layers] if leaf == "weight_shape" else whole.chunk(count)
        )
        cut |= {f"{layer}.{leaf}": part for layer, part in zip(layers, parts, strict=True)}
    return cut


class _Names:
    """Names under which transformers finds each tensor again: the original checkpoint's, or else the model's own."""

    def __init__(self, model: Any) -> None:
        self._model = model
        conversions = get_model_conversion_mapping(model)
        self._renamings = [one for one in conversions if isinstance(one, WeightRenaming)]
        self._converters = [one for one in conversions if isinstance(one, WeightConverter)]
        self._reversed = [
            one.reverse_transform() for one in conversions_of(model)[::-1] if isinstance(one, WeightRenaming)
        ]
        for one in self._converters:
            if len(one.target_patterns) > 1 and all(source.endswith(".weight") for source in one.source_patterns):
                raise CannotReopen(f"it cuts {one.source_patterns[0]} apart as it loads")
        if any(type(module).__name__ == "Llama4TextExperts" for module in model.modules()):
            raise CannotReopen("it takes Llama 4's experts to have 4 bits as well")

    def original(self, key: str) -> str:
        name: str = rename_source_key(key, self._reversed, [])[0]
        return name

    def _load(self, key: str) -> tuple[str, str | None]:
        found: tuple[str, str | None] = rename_source_key(key, self._renamings, self._converters)
        return found

    def of_tensor(self, key: str) -> str:
        for name in (self.original(key), key):
            if self._load(name) == (key, None):
                return name
        raise CannotReopen(f"it rearranges {key} as it loads")

    def _stems(self, stem: str) -> tuple[str, str]:
        return self.original(f"{stem}.weight").removesuffix(".weight"), stem

    def of_layer(self, stem: str) -> str:
        # Its own converter for 4-bit layers takes the first "weight" in a name for the tensor's.
        for name in (one for one in self._stems(stem) if not re.search(r"weight\b", one)):
            if all(self._load(f"{name}.{part}") == (f"{stem}.{part}", None) for part in ("weight", "weight_packed")):
                return name
        raise CannotReopen(f"it rearranges {stem} as it loads")

    def of_experts(self, stack: str, count: int) -> list[list[str]]:
        """The layers of each expert. transformers takes no 4-bit stack, and stacks layers only for some models."""
        block, _, leaf = stack.rpartition(".")
        is_sequential = isinstance(self._model.get_submodule(block), Llama4Experts)
        for parts in _EXPERT_NAMES[leaf]:
            for choice in range(2):
                experts = [
                    [self._stems(f"{block}.{expert}.{part}")[choice] for part in parts] for expert in range(count)
                ]
                if is_sequential or all(self._is_stacked_into(stack, layer) for layer in experts[0]):
                    return experts
        raise CannotReopen("it takes this architecture's experts only in 16 bits")

    def _is_stacked_into(self, stack: str, layer: str) -> bool:
        target, pattern = self._load(f"{layer}.weight")
        operations = [op for one in self._converters if pattern in one.source_patterns for op in one.operations]
        return target == stack and bool(operations) and {*map(type, operations)} <= {MergeModulelist, Concatenate}
