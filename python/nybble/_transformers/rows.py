"""Takes 4-bit layers through a converter without dequantizing them.

A converter cuts, joins, stacks, permutes or transposes tensors. It is run on narrow stand-ins that hold the number of
each row. If the rows come out whole, the numbers say where each one went, and 4-bit rows can be moved alike.
"""

from __future__ import annotations

import dataclasses
import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nybble._matrix import QuantizedMatrix, join
from nybble._transformers.files import Files, Stored
from nybble._transformers.routes import Route, Routes

_COLUMNS = 6  # enough to show a cut in two or three, or an interleaving


def _has_inputs(layer: Stored, k: int) -> bool:
    """A writer may pad K to whole groups, and leave it to the model to know better."""
    return layer.layer is not None and 0 <= layer.shape[-1] - k < (layer.layer.group_size or layer.shape[-1])


def trace_rows(routes: Routes, route: Route, shapes: dict[str, tuple[int, ...]]) -> dict[str, NDArray[np.int64]] | None:
    """For each target, whose shape is given as (..., n, k), the numbers of its rows. None if it is not whole rows."""
    if not all(_has_inputs(source, shape[-1]) for source in route.sources for shape in shapes.values()):
        return None
    counts = [math.prod(source.shape[:-1]) for source in route.sources]
    numbers = torch.arange(sum(counts) * _COLUMNS, device="cpu").view(-1, _COLUMNS).split(counts)
    stand_ins = [one.view(*source.shape[:-1], _COLUMNS) for source, one in zip(route.sources, numbers, strict=True)]
    try:
        arranged = routes.arrange(route, stand_ins)
    except ValueError:
        return None
    rows = {name: one for name, shape in shapes.items() if (one := _whole_rows(arranged[name], shape)) is not None}
    return rows if len(rows) == len(shapes) else None


def _whole_rows(arranged: Tensor, shape: tuple[int, ...]) -> NDArray[np.int64] | None:
    for numbers in (arranged, arranged.mT) if arranged.ndim > 1 and arranged.dtype == torch.int64 else ():
        if numbers.shape == (*shape[:-1], _COLUMNS):
            rows = numbers.numpy()[..., 0] // _COLUMNS
            if np.array_equal(numbers.numpy(), rows[..., None] * _COLUMNS + np.arange(_COLUMNS)):
                return np.asarray(rows.reshape(-1, shape[-2]))
    return None


def gather_rows(files: Files, route: Route, rows: NDArray[np.int64], k: int) -> list[QuantizedMatrix]:
    """A matrix for each row of `rows`."""
    stored = [(source, expert) for source in route.sources for expert in range(math.prod(source.shape[:-2]))]
    heights = np.array([source.shape[-2] for source, _ in stored])
    starts = heights.cumsum() - heights
    matrices = []
    for numbers in rows:
        owners = starts.searchsorted(numbers, "right") - 1
        used = np.flatnonzero(np.bincount(owners))
        parts = [files.matrix(*stored[one]) for one in used]
        parts = [part if part.k == k else part.slice_k(0, k) for part in parts]
        shifts = np.zeros_like(starts)
        shifts[used] = starts[used] - (heights[used].cumsum() - heights[used])
        matrices.append(_take(parts[0] if len(parts) == 1 else join(parts), numbers - shifts[owners]))
    return matrices


def _take(matrix: QuantizedMatrix, rows: NDArray[np.int64]) -> QuantizedMatrix:
    if (np.diff(rows) == 1).all():
        return matrix if len(rows) == matrix.n else matrix.slice_n(int(rows[0]), int(rows[-1]) + 1)
    arrays = matrix.arrays()
    by_row = {name: one[rows] for name, one in vars(arrays).items() if np.ndim(one) == 2}
    return QuantizedMatrix(dataclasses.replace(arrays, **by_row))
