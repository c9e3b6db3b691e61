"""Takes 4-bit layers through a converter without dequantizing them.

A converter cuts, joins, stacks, permutes or transposes tensors. It is run on narrow stand-ins that hold the number of
each row. If the rows come out whole, the numbers say where each one went, and 4-bit rows can be moved alike.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nybble._matrix import QuantizedMatrix, join
from nybble._transformers.files import Stored
from nybble._transformers.routes import Route, Routes

STAND_IN_COLUMNS = 6  # enough to show a cut in two or three, or an interleaving


class Recipe(NamedTuple):
    """For one matrix: join these, and take those rows."""

    parts: list[tuple[int, int]]  # the number of a route's source, and of an expert in it
    rows: range | NDArray[np.int64]


class Tracer:
    def __init__(self, routes: Routes) -> None:
        self._routes = routes
        self._known: dict[Any, list[list[Recipe]] | None] = {}  # most layers are like the one before

    def trace(self, route: Route, shapes: Sequence[tuple[int, ...]], turned: bool | None) -> list[list[Recipe]] | None:
        """For each target, whose shape is given as (..., n, k), its matrices. None if they are not whole rows.

        `turned` is whether the rows must come out as columns. With None, either will do.
        """
        if not all(len(shape) > 1 and _has_inputs(source, shape[-1]) for source in route.sources for shape in shapes):
            return None
        case = turned, route.converter, *route.patterns, *(source.shape for source in route.sources), *shapes
        if case not in self._known:
            self._known[case] = self._run(route, shapes, turned)
        return self._known[case]

    def _run(self, route: Route, shapes: Sequence[tuple[int, ...]], turned: bool | None) -> list[list[Recipe]] | None:
        counts = [math.prod(source.shape[:-1]) for source in route.sources]
        numbers = torch.arange(sum(counts) * STAND_IN_COLUMNS, device="cpu").view(-1, STAND_IN_COLUMNS).split(counts)
        stand_ins = [
            one.view(*source.shape[:-1], STAND_IN_COLUMNS) for source, one in zip(route.sources, numbers, strict=True)
        ]
        try:
            arranged = self._routes.arrange(route, stand_ins)
        except ValueError:
            return None
        rows = [whole_rows(arranged[name], shape, turned) for name, shape in zip(route.targets, shapes, strict=True)]
        recipes = [_recipes(route.sources, one) for one in rows if one is not None]
        return recipes if len(recipes) == len(shapes) else None


def _has_inputs(source: Stored, k: int) -> bool:
    """A writer may pad K to whole groups, and leave it to the model to know better."""
    if source.layer is None:
        return source.shape[1:] == (k,)
    return 0 <= source.shape[-1] - k < (source.layer.group_size or source.shape[-1])


def whole_rows(arranged: Tensor, shape: tuple[int, ...], turned: bool | None) -> NDArray[np.int64] | None:
    if arranged.ndim < 2 or arranged.dtype != torch.int64:
        return None
    for is_turned, numbers in ((False, arranged), (True, arranged.mT)):
        if turned in (None, is_turned) and numbers.shape == (*shape[:-1], STAND_IN_COLUMNS):
            rows = numbers.numpy()[..., 0] // STAND_IN_COLUMNS
            if np.array_equal(numbers.numpy(), rows[..., None] * STAND_IN_COLUMNS + np.arange(STAND_IN_COLUMNS)):
                return np.asarray(rows.reshape(-1, shape[-2]))
    return None


def _recipes(sources: Sequence[Stored], rows: NDArray[np.int64]) -> list[Recipe]:
    stored = [(number, expert) for number, one in enumerate(sources) for expert in range(math.prod(one.shape[:-2]))]
    heights = np.array([sources[number].shape[-2] for number, _ in stored])
    starts = heights.cumsum() - heights
    recipes = []
    for numbers in rows:
        owners = starts.searchsorted(numbers, "right") - 1
        used, places = np.unique(owners, return_inverse=True)
        joined = numbers - starts[owners] + (heights[used].cumsum() - heights[used])[places]
        is_range = (np.diff(joined) == 1).all()
        recipes.append(Recipe([stored[one] for one in used], range(joined[0], joined[-1] + 1) if is_range else joined))
    return recipes


def parts_of(
    recipe: Recipe, route: Route, read: Callable[[Stored, int], QuantizedMatrix], k: int
) -> list[QuantizedMatrix]:
    parts = [read(route.sources[number], expert) for number, expert in recipe.parts]
    return [part if part.k == k else part.slice_k(0, k) for part in parts]


def dequantize_rows(recipe: Recipe, parts: Sequence[QuantizedMatrix], dtype: torch.dtype) -> Tensor:
    weights = [part.dequantize(torch.float32 if dtype == torch.float64 else dtype) for part in parts]
    whole: Tensor = weights[0] if len(parts) == 1 else torch.cat(weights)
    is_all = isinstance(recipe.rows, range) and len(recipe.rows) == len(whole)
    return whole if is_all else whole[torch.as_tensor(recipe.rows, device="cpu")]


def take_rows(recipe: Recipe, parts: Sequence[QuantizedMatrix]) -> QuantizedMatrix:
    try:
        matrix, rows = parts[0] if len(parts) == 1 else join(parts), recipe.rows
    except ValueError as error:
        raise ValueError(f"{error}. To dequantize them instead, name their module in ignore") from None
    if isinstance(rows, range):
        return matrix if len(rows) == matrix.n else matrix.slice_n(rows.start, rows.stop)
    arrays = matrix.wide_arrays()
    by_row = {name: one[rows] for name, one in vars(arrays).items() if np.ndim(one) == 2}
    return QuantizedMatrix(dataclasses.replace(arrays, **by_row))
