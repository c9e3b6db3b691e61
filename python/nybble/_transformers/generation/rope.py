"""Rope in one kernel for the queries and one for the keys, in place of five each.

For one token, rope multiplies every head by the same matrix. The model's own function gives that matrix, once a step,
when it is applied to the identity. So any kind of rope is served.
"""

from __future__ import annotations

import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_FUNCTION = "apply_rotary_pos_emb"


class _Rope:
    def __init__(self, theirs: Callable[..., Any]) -> None:
        self._theirs = theirs
        self._matrices: list[tuple[Tensor, Tensor, Tensor]] = []  # each with its cosines and sines

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if len(arguments) != 4 or options or not self._serves(*arguments[:2]):
            return self._theirs(*arguments, **options)
        queries, keys, cos, sin = arguments
        batch, _, _, width = queries.shape
        matrix = next((one for c, s, one in self._matrices if c is cos and s is sin), None)
        if matrix is None:
            identity = torch.eye(width, dtype=queries.dtype, device=queries.device)
            identity = identity[None, :, None].repeat(batch, 1, 1, 1)  # a head for each row
            matrix = self._theirs(identity, identity, cos, sin)[0][:, :, 0]
            self._matrices.append((cos, sin, matrix))
        return tuple(torch.bmm(heads[:, :, 0].to(matrix.dtype), matrix)[:, :, None] for heads in (queries, keys))

    @staticmethod
    def _serves(queries: Tensor, keys: Tensor) -> bool:
        is_exact = queries.dtype != torch.float32 or torch.backends.cuda.matmul.fp32_precision != "tf32"
        return is_exact and queries.ndim == keys.ndim == 4 and queries.shape[2:] == keys.shape[2:] == (1, keys.shape[3])


class Ropes:
    """transformers has no hook for rope, so a twin's attention gets a copy of its code that sees another function."""

    def __init__(self) -> None:
        self._classes: dict[type, type] = {}

    def class_for(self, kind: type) -> type:
        if kind not in self._classes:
            self._classes[kind] = self._make_class(kind)
        return self._classes[kind]

    @staticmethod
    def _make_class(kind: type) -> type:
        theirs = next((one for one in kind.__mro__ if one.__module__.startswith("transformers.")), object)
        code = inspect.unwrap(vars(theirs)["forward"]) if "forward" in vars(theirs) else None
        if not isinstance(code, types.FunctionType) or _FUNCTION not in code.__code__.co_names:
            return kind
        names = code.__globals__ | {_FUNCTION: _Rope(code.__globals__[_FUNCTION])}
        forward = types.FunctionType(code.__code__, names, None, code.__defaults__, code.__closure__)
        forward.__kwdefaults__ = code.__kwdefaults__
        own = type(kind.__name__, (theirs,), {"forward": forward})
        return own if kind is theirs else type(kind.__name__, (kind, own), {})
