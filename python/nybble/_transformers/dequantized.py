"""A second copy of a saved model, in ordinary weights, for transformers to open."""

from __future__ import annotations

import json
import re
import types
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils.logging import tqdm

from nybble._transformers.compressed import conversions_of, packed_modules
from nybble.torch import _saving
from nybble.torch._module import PackedModule

DEQUANTIZED_INDEX = "dequantized-for-transformers.safetensors.index.json"


def write_dequantized(model: Any, tensors: dict[str, Tensor], dtype: torch.dtype, folder: Path) -> None:
    """A shard for each numbered layer, so that only one is in memory, and what a converter joins is together."""
    if getattr(model.config, "nybble_added_biases", False):
        raise NotImplementedError(
            f"the checkpoint gave layers a bias for which {type(model).__name__} has no place in transformers; save "
            "it with for_transformers=False"
        )
    packed = packed_modules(model)
    layers: dict[str, dict[str, Tensor | str]] = defaultdict(dict)
    for key, tensor in tensors.items():
        stem, _, leaf = key.rpartition(".")
        layer = layers[found[0] if (found := re.match(r".*?\.\d+\.", key)) else ""]
        if (module := packed.get(stem)) is None:
            layer[key] = tensor
        elif leaf == "bias":
            layer[f"{stem}_bias" if module._is_stack else key] = tensor
        else:
            layer[stem if module._is_stack else f"{stem}.weight"] = stem

    # A converter that looks at the shapes first takes a parameter as it is.
    needed = [one for one in conversions_of(model) if not any(vars(op).get("check_dims") for op in _operations(one))]
    saver = types.SimpleNamespace(_weight_conversions=needed, config=model.config)
    weight_map: dict[str, str] = {}
    size = 0
    for number, layer in enumerate(tqdm(layers.values(), desc="Writing the dequantized copy"), 1):
        shard = {
            key: _weights(packed[one], one, tensors, dtype) if isinstance(one, str) else one
            for key, one in layer.items()
        }
        shard = {key: one.contiguous() for key, one in revert_weight_conversion(saver, shard).items()}
        file = f"dequantized-{number:05}-of-{len(layers):05}.safetensors"
        save_file(shard, folder / file, {"format": "pt"})
        weight_map |= dict.fromkeys(shard, file)
        size += sum(one.nbytes for one in shard.values())
    index = {"metadata": {"total_size": size}, "weight_map": weight_map}
    (folder / DEQUANTIZED_INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")


def _operations(conversion: Any) -> Any:
    return getattr(conversion, "operations", ())


def _weights(module: PackedModule, stem: str, tensors: dict[str, Tensor], dtype: torch.dtype) -> Tensor:
    """From the tensors that are being saved, which need not be the module's own."""
    saved = {name: tensors[key] for name in _saving.NAMES if (key := f"{stem}.{name}") in tensors}
    weights = torch.empty(module._shape, dtype=dtype, device="cpu")
    for one, matrix in zip(weights, module._matrices_of(saved), strict=True):
        one.copy_(matrix.dequantize(dtype))
    weights = weights if module._is_stack else weights[0]
    return weights.mT if module.replaces_transposed else weights
