"""A checkpoint's tensors, under the names and shapes that they would have in 16 bits."""

from __future__ import annotations

import functools
import glob
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_utils import load_state_dict

from nybble._checkpoint import Checkpoint, Entry
from nybble._matrix import QuantizedMatrix

SETTINGS_FILES = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")
_FLOATS = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32}


@dataclass(frozen=True)
class Stored:
    """A plain tensor, a quantized layer's weights, or its bias."""

    key: str
    shape: tuple[int, ...]
    read: Callable[[], Tensor]
    layer: Entry | None = None  # of the weights only
    is_plain: bool = True  # so that transformers could load it by itself

    @property
    def name(self) -> str:
        return self.key if self.layer is None else self.layer.name


class Files:
    conversions: list[Any] | None = None  # in place of the model's own

    def __init__(self, paths: Sequence[str], extra_names: Sequence[str], whole_folder: bool) -> None:
        self.folder = os.path.dirname(paths[0])
        self.tensors: dict[str, Stored] = {}
        self.writer: str | None = None
        self._float_matrices: set[str] = set()
        if paths[0].endswith((".safetensors", ".gguf")):
            self._open_checkpoint(self.folder if whole_folder else paths[0])
            paths = [path for path in paths if os.path.basename(path) in extra_names]
        for path in paths:
            for key, tensor in load_state_dict(path).items():
                if key.endswith(("qweight", "weight_packed")) or (key.endswith("weight") and tensor.itemsize == 1):
                    raise NotImplementedError(f"{key!r} of {path} is quantized; convert that file to safetensors")
                self.tensors[key] = Stored(key, tuple(tensor.shape), tensor.detach)
        self.is_quantized = any(one.layer is not None for one in self.tensors.values())

    def _open_checkpoint(self, path: str) -> None:
        checkpoint = self._checkpoint = Checkpoint(path)
        if checkpoint.problem is not None:
            raise NotImplementedError(f"cannot load {self.folder}: {checkpoint.problem}")
        self.writer = checkpoint.writer
        for entry in checkpoint.entries():
            if entry.kind == "dense":
                read = functools.partial(checkpoint.read_tensor, entry.name, _FLOATS.get(entry.format, torch.float32))
                self.tensors[entry.name] = Stored(entry.name, entry.shape, read)
                if len(entry.shape) == 2 and entry.format in _FLOATS:
                    self._float_matrices.add(entry.name)
                continue
            weights, bias = f"{entry.name}.weight", f"{entry.name}.bias"
            read = functools.partial(_dequantize, checkpoint, entry)
            self.tensors[weights] = Stored(weights, entry.shape, read, entry, is_plain=False)
            if entry.has_bias:
                read = functools.partial(_bias, checkpoint, entry)
                self.tensors[bias] = Stored(bias, entry.shape[:-1], read, is_plain=False)

    def key_of(self, name: str) -> str:
        """What a tensor of the files is part of: `q_proj.qzeros` of `q_proj.weight`."""
        if name in self.tensors:
            return name
        for separator in reversed(list(re.finditer("[._]", name))):
            key = f"{name[: separator.start()]}.{'bias' if name.endswith('bias') else 'weight'}"
            if key in self.tensors and not self.tensors[key].is_plain:
                return key
        return name

    def require_readable(self, stored: Stored) -> None:
        if stored.layer is not None and stored.layer.kind == "unsupported":
            self._checkpoint.layer(stored.name)  # which raises the exception that suits its problem

    def matrix(self, layer: Stored, expert: int) -> QuantizedMatrix:
        return self._checkpoint.expert(layer.name, expert)

    def importance(self, stored: Stored) -> Any:
        return self._checkpoint.importance(stored.key) if stored.key in self._float_matrices else None


def _dequantize(checkpoint: Checkpoint, layer: Entry) -> Tensor:
    weights = torch.empty(layer.shape, dtype=torch.float32, device="cpu")
    for expert, one in enumerate(weights.view(-1, *layer.shape[-2:])):
        one.copy_(checkpoint.expert(layer.name, expert).dequantize(torch.float32))
    return weights


def _bias(checkpoint: Checkpoint, layer: Entry) -> Tensor:
    return torch.as_tensor(checkpoint.bias(layer.name), device="cpu")


def safetensors_in(folder: str) -> list[str]:
    return sorted(glob.glob(os.path.join(glob.escape(folder), "*.safetensors")))


def with_text_config(config: Any) -> list[Any]:
    """`AutoModelForCausalLM` takes a multimodal model's settings from its text config alone."""
    return [config, *filter(None, [getattr(config, "text_config", None)])]


def forget_quantization(config: Any) -> None:
    """Removes each writer's settings from a model's config."""
    for name in ("quantization_config", "compression_config", "quantization"):
        vars(config).pop(name, None)
    for name in config.sub_configs:
        if hasattr(part := getattr(config, name, None), "sub_configs"):
            forget_quantization(part)
