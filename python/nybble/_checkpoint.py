"""Quantized models as they are published."""

from __future__ import annotations

import math
import os
import sys
import warnings
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from nybble import _core
from nybble._frameworks import CPU, framework_of, new_array
from nybble._matrix import QuantizedMatrix, copy_from

INTEGER_FORMATS = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


@dataclass(frozen=True, kw_only=True)
class Entry:
    """A 4-bit layer with all its tensors, or one tensor that belongs to no layer."""

    kind: Literal["layer", "dense", "unsupported"]
    name: str
    format: str
    shape: tuple[int, ...]  # of a layer: (n, k) or (experts, n, k)
    group_size: int
    bytes: int
    has_bias: bool
    problem: str | None  # why an unsupported entry cannot be read


def _entry_of(entry: _core.Entry) -> Entry:
    kinds: tuple[Literal["layer", "dense", "unsupported"], ...] = ("layer", "dense", "unsupported")
    return Entry(
        kind=kinds[entry.kind - 1],
        name=entry.name,
        format=entry.format,
        shape=tuple(entry.shape),
        group_size=entry.group_size,
        bytes=entry.bytes,
        has_bias=entry.has_bias,
        problem=entry.problem or None,
    )


class Checkpoint:
    """A model folder, a .safetensors file or a .gguf file. Opening it reads only the headers.

    Attributes:
        writer: such as "GPTQModel", "Quark" or "GGUF", or an unknown quant_method; None if the files name none.
        problem: why none of its quantized layers can be read, if that is so.
        warnings: about the whole checkpoint. Opening it issues each of them.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        try:
            self._handle = _core.Checkpoint(os.path.expanduser(path))
        except LookupError as error:
            raise FileNotFoundError(str(error)) from None
        self._examined: set[str] = set()
        writer, problem, texts = self._handle.info()
        self.writer: str | None = writer or None
        self.problem: str | None = problem or None
        self.warnings: tuple[str, ...] = tuple(texts)
        for text in texts:
            warnings.warn(text, stacklevel=2)

    def entries(self) -> list[Entry]:
        return [_entry_of(entry) for entry in self._handle.entries()]

    def find(self, name: str) -> Entry:
        return _entry_of(self._handle.find(name))

    def layer(self, name: str) -> QuantizedMatrix:
        """Warns, once, of anything in it that is doubtful."""
        matrix = QuantizedMatrix(self._handle.layer(name))
        self._warn(name)
        return matrix

    def expert(self, name: str, index: int) -> QuantizedMatrix:
        matrix = QuantizedMatrix(self._handle.expert(name, index))
        self._warn(name)
        return matrix

    def bias(self, name: str) -> NDArray[np.float32] | None:
        """Of a layer, [n]; of a stack, [experts, n]."""
        values = self._handle.bias(name)
        return None if values is None else np.array(values, np.float32).reshape(self.find(name).shape[:-1])

    def read_tensor(self, name: str, dtype: Any = np.float32) -> Any:
        """A dense entry: a tensor for one of torch's types, and otherwise a NumPy array. Integers keep their type.

        It also reads a tensor that is unsupported only because it must be applied, such as AWQ's `act.scales`.
        """
        found = self._handle.find(name)
        entry, address = _entry_of(found), found.data
        if address and entry.format in INTEGER_FORMATS:
            integers = copy_from(address, entry.shape, INTEGER_FORMATS[entry.format])
            torch = sys.modules.get("torch")
            return torch.from_numpy(integers) if torch is not None and isinstance(dtype, torch.dtype) else integers
        shape = entry.shape if address else ()
        values = new_array((math.prod(shape[:-1]), math.prod(shape[-1:])), dtype)
        self._handle.read_tensor(name, framework_of("the tensor", values).view("the tensor", values, CPU, None))
        return values.reshape(shape)

    def importance(self, name: str) -> NDArray[np.float32]:
        """For `quantize`: a guess at how large each input of a dense matrix is, from the weights around it."""
        return np.array(self._handle.importance(name), np.float32)

    def _warn(self, name: str) -> None:
        if name not in self._examined and (text := self._handle.warning(name)) is not None:
            warnings.warn(text, stacklevel=3)
        self._examined.add(name)
