"""A GGUF file as a model's tensors. transformers knows their names, and how llama.cpp's converter changed them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import modeling_gguf_pytorch_utils as processors
from transformers.integrations import gguf as converters

from nybble._matrix import QuantizedMatrix
from nybble._transformers.files import Files, Stored
from nybble._transformers.gguf_rope import ROPE_TENSORS
from nybble._transformers.rows import STAND_IN_COLUMNS, Recipe, take_rows, whole_rows

_EXPERTS = re.compile(r"blk\.(\d+)\.ffn_(gate|up|down)_exps\.(weight|bias)")
_IN_BLOCK = re.compile(r"blk\.(\d+)\.(.*)")
_EMBEDDING, _HEAD = "token_embd.weight", "output.weight"


def read_metadata(path: str) -> dict[str, Any]:
    metadata: dict[str, Any] = converters.read_gguf_metadata(path)[0]
    return metadata


class GgufFiles(Files):
    """transformers describes newer architectures by converters, and older ones by a processor of NumPy arrays."""

    def __init__(self, path: str, model: Any) -> None:
        super().__init__([path], (), whole_folder=False)
        stored = {
            key: dataclasses.replace(one, is_plain=False)
            for key, one in self.tensors.items()
            if key not in ROPE_TENSORS
        }
        if _HEAD not in stored and _EMBEDDING in stored and stored[_EMBEDDING].layer and model.get_output_embeddings():
            stored[_HEAD] = dataclasses.replace(stored[_EMBEDDING], key=_HEAD)
        self._rows: dict[str, NDArray[np.int64]] = {}
        self.tensors = stored
        architecture = read_metadata(path)["general.architecture"]
        if converters.is_gguf_arch_supported(architecture):
            self.conversions = converters.get_gguf_conversion_mapping(architecture, model.config)
            return
        kind = processors.TENSOR_PROCESSORS.get(architecture, processors.TensorProcessor)
        self._processor = kind(config=model.config.to_dict())
        self._names = processors.get_gguf_hf_weights_map(model, self._processor)
        self._names = _other_names(stored, self._names, model) | self._names
        self.conversions = []
        self.tensors = {one.key: one for one in (self._restore(one, model) for one in stored.values())}

    def matrix(self, layer: Stored, expert: int) -> QuantizedMatrix:
        matrix = super().matrix(layer, expert)
        return matrix if layer.key not in self._rows else take_rows(Recipe([], self._rows[layer.key]), [matrix])

    def importance(self, stored: Stored) -> None:
        return None

    def _process(self, key: str, weights: NDArray[Any]) -> tuple[str, NDArray[Any]]:
        """It may give its result, or put it among the parameters."""
        parameters: dict[str, Any] = {"tensors": {}}
        result = self._processor.process(weights, key, tensor_key_mapping=self._names, parsed_parameters=parameters)
        if parameters["tensors"]:
            name, tensor = parameters["tensors"].popitem()
            return name, tensor.numpy()
        return self._names.get(result.name, key), result.weights

    def _read(self, key: str, read: Callable[[], Tensor]) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(self._process(key, read().float().numpy())[1]))

    def _restore(self, stored: Stored, model: Any) -> Stored:
        if found := _EXPERTS.fullmatch(stored.key):
            layer, part, leaf = found.groups()
            return dataclasses.replace(
                stored, key=f"{model.base_model_prefix}.layers.{layer}.stacks.{part}_proj.{leaf}"
            )
        self.require_readable(stored)
        read = functools.partial(self._read, stored.key, stored.read)
        if stored.layer is not None and len(stored.shape) == 2:
            n = stored.shape[0]
            with contextlib.suppress(ValueError):  # from a processor that needs all the columns
                key, numbers = self._process(stored.key, np.arange(n * STAND_IN_COLUMNS).reshape(n, -1))
                if (rows := whole_rows(torch.from_numpy(numbers.copy()), stored.shape, None)) is not None:
                    if (rows[0] != np.arange(n)).any():
                        self._rows[key] = rows[0]
                    return dataclasses.replace(stored, key=key, read=read)
        key, ones = self._process(stored.key, np.broadcast_to(np.float32(-1), stored.shape))
        return Stored(key, ones.shape, read, is_plain=False)


def _other_names(keys: Iterable[str], names: Mapping[str, str], model: Any) -> dict[str, str]:
    """transformers names only what the model has. Another tensor gets the name that it would have in its layer, so that
    it is judged like one of any checkpoint: as a bias to add, as idle, or as a reason to refuse.
    """
    layers, parts = "", {}
    for key, name in names.items():
        if (theirs := _IN_BLOCK.fullmatch(key)) and (ours := re.fullmatch(r"(.*?)\.\d+\.(.*)", name)):
            layers, parts[theirs[2]] = ours[1], ours[2]
    biases = {f"{part[:-6]}bias": f"{name[:-6]}bias" for part, name in parts.items() if part.endswith(".weight")}
    parts = biases | parts
    found = filter(None, map(_IN_BLOCK.fullmatch, keys))
    others = {one[0]: f"{layers}.{one[1]}.{parts.get(one[2], one[2])}" for one in found}
    heads = (name for name, module in model.named_modules() if module is model.get_output_embeddings())
    return others | {_HEAD: f"{next(heads, 'output')}.weight"}
