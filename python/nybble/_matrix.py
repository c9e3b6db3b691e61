"""Quantized matrices on the host."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from nybble import _core
from nybble._frameworks import CPU, DTYPES, Array, choose, dtype_name, framework_of, new_array

SUBSCALE_TYPES = {"none": 0, "int8": 1, "e4m3": 2, "e8m0": 3}


@dataclass(frozen=True, eq=False)
class Arrays:
    """A matrix as plain arrays, with the meanings that <nybble/matrix.h> gives them.

    Codes follow each other from the lowest bit up, so two nibbles share a byte with the first in its low half. NumPy
    has no bfloat16, so such scales and offsets are their bits, as uint16.
    """

    k: int
    codes: NDArray[np.uint8]
    scales: NDArray[Any]
    _: KW_ONLY
    group_size: int = 0  # the whole row
    zeros: NDArray[np.uint8] | None = None
    float_zeros: NDArray[Any] | None = None
    offsets: NDArray[Any] | None = None
    table: NDArray[np.float32] | None = None
    group_index: NDArray[np.int32] | None = None
    subscales: NDArray[np.uint8] | None = None
    suboffsets: NDArray[np.uint8] | None = None
    subscale_type: Literal["none", "int8", "e4m3", "e8m0"] = "none"
    scale_span: int = 1
    scales_divide: bool = False
    signed_codes: bool = False
    code_bits: int = 4
    float_codes: bool = False


_SETTINGS = ("group_size", "signed_codes", "scale_span", "scales_divide", "code_bits", "float_codes")
_SCALE_TYPES = {"float32": DTYPES["float32"], "float16": DTYPES["float16"], "uint16": DTYPES["bfloat16"]}


def _name_of(code: int, codes: dict[str, int]) -> Any:
    return next(name for name, value in codes.items() if value == code)


def _layouts(fields: _core.Arrays) -> dict[str, tuple[tuple[int, ...], str]]:
    """The shape and type of each array."""
    n, k, groups, span = fields.n, fields.k, fields.groups, fields.scale_span
    scales = (n, -(-groups // span) if span > 0 else 1), _name_of(fields.scale_type, _SCALE_TYPES)
    return {
        "codes": ((n, (k * fields.code_bits + 7) // 8), "uint8"),
        "scales": scales,
        "zeros": ((n, (groups * fields.code_bits + 7) // 8), "uint8"),
        "float_zeros": scales,
        "offsets": scales,
        "table": ((16,), "float32"),
        "group_index": ((k,), "int32"),
        "subscales": ((n, groups), "uint8"),
        "suboffsets": ((n, groups), "uint8"),
    }


def copy_from(address: int, shape: tuple[int, ...], dtype: str) -> NDArray[Any]:
    array = np.empty(shape, dtype)
    ctypes.memmove(array.ctypes.data, address, array.nbytes)
    return array


def _make(arrays: Arrays) -> _core.Matrix:
    by_group = arrays.scales if arrays.subscales is None else arrays.subscales
    if np.ndim(arrays.codes) != 2 or np.ndim(by_group) != 2:
        raise ValueError("codes and scales must have two dimensions, with a row for each output")
    fields = _core.Arrays()
    fields.n, fields.k, fields.groups = len(arrays.codes), arrays.k, by_group.shape[1]
    fields.scale_type = choose("the type of the scales", str(arrays.scales.dtype), _SCALE_TYPES)
    fields.subscale_type = choose("subscale_type", arrays.subscale_type, SUBSCALE_TYPES)
    for name in _SETTINGS:
        setattr(fields, name, getattr(arrays, name))
    alive = []
    for name, (shape, dtype) in _layouts(fields).items():
        if (array := getattr(arrays, name)) is None:
            continue
        if (array.shape, str(array.dtype)) != (shape, dtype):
            raise ValueError(f"{name} is {array.dtype} {array.shape}; it must be {dtype} {shape}")
        if math.prod(shape) == 0:
            raise ValueError(f"{name} is empty")
        alive.append(np.ascontiguousarray(array))
        setattr(fields, name, alive[-1].ctypes.data)
    return _core.Matrix(fields)


class QuantizedMatrix:
    """N outputs by K inputs, on the host and immutable. It comes from a `Checkpoint`, `quantize` or `Arrays`."""

    def __init__(self, source: Arrays | _core.Matrix) -> None:
        if not isinstance(source, (Arrays, _core.Matrix)):
            raise TypeError(
                f"the source is a {type(source).__name__}; it must be Arrays. For dense weights, use quantize()"
            )
        self._handle = _make(source) if isinstance(source, Arrays) else source
        fields = self._handle.wide_arrays()
        self._n, self._k, self._code_bits = fields.n, fields.k, fields.code_bits

    @property
    def n(self) -> int:
        return self._n

    @property
    def k(self) -> int:
        return self._k

    @property
    def code_bits(self) -> int:
        return self._code_bits

    def __repr__(self) -> str:
        return f"QuantizedMatrix(n={self.n}, k={self.k})"

    def __reduce__(self) -> tuple[Any, ...]:
        return QuantizedMatrix, (self.wide_arrays(),)

    def arrays(self) -> Arrays:
        """A copy. It refuses codes of more than 4 bits, so that they are never taken for nibbles."""
        return self._copy(self._handle.arrays())

    def wide_arrays(self) -> Arrays:
        """The same for codes of any width."""
        return self._copy(self._handle.wide_arrays())

    def _copy(self, fields: _core.Arrays) -> Arrays:
        found: dict[str, Any] = {name: getattr(fields, name) for name in _SETTINGS}
        for name, layout in _layouts(fields).items():
            if address := getattr(fields, name):
                found[name] = copy_from(address, *layout)
        return Arrays(self.k, subscale_type=_name_of(fields.subscale_type, SUBSCALE_TYPES), **found)

    def dequantize(self, dtype: Any = np.float32) -> Any:
        """The weights, [n, k]: a tensor for one of torch's types, and otherwise a NumPy array."""
        weights = new_array((self.n, self.k), dtype)
        self._handle.dequantize(framework_of("the weights", weights).view("the weights", weights, CPU, None))
        return weights

    def slice_n(self, begin: int, end: int) -> QuantizedMatrix:
        return QuantizedMatrix(self._handle.slice_n(begin, end))

    def slice_k(self, begin: int, end: int) -> QuantizedMatrix:
        """It may cut through groups."""
        return QuantizedMatrix(self._handle.slice_k(begin, end))


def handles_of(matrices: Iterable[QuantizedMatrix]) -> list[_core.Matrix]:
    handles = []
    for matrix in matrices:
        if not isinstance(matrix, QuantizedMatrix):
            raise TypeError(f"a matrix is a {type(matrix).__name__}; it must be a QuantizedMatrix, as from quantize()")
        handles.append(matrix._handle)
    return handles


def join(parts: Iterable[QuantizedMatrix]) -> QuantizedMatrix:
    """Stacks matrices along N, as for a fused q/k/v."""
    return QuantizedMatrix(_core.join(handles_of(parts)))


def quantize(
    weights: Array,
    *,
    group_size: int = 128,
    zero_points: bool = False,
    scale_type: Any = "float16",
    search_scales: bool = True,
    importance: Array | None = None,
    code_bits: int = 4,
) -> QuantizedMatrix:
    """Rounds [n, k] weights to integers, on the CPU. `group_size` is a multiple of 16, or 0 for the whole row.

    `importance`, [k], says how much the search for scales minds each input's errors.
    """
    framework = framework_of("the array of weights", weights)
    if weights.ndim != 2:
        raise ValueError(f"the weights have the shape {tuple(weights.shape)}; it must be (outputs, inputs)")
    copies = [weights if isinstance(weights, np.ndarray) else weights.detach().cpu()]
    view = framework.view("the array of weights", copies[0], CPU, copies)
    scale_code = choose("scale_type", dtype_name(scale_type), DTYPES)
    by_input = np.array([1] * weights.shape[1] if importance is None else importance.tolist(), np.float32)
    importance_view = framework_of("the importance", by_input).view("the importance", by_input, CPU, copies)
    return QuantizedMatrix(
        _core.quantize(view, group_size, scale_code, zero_points, search_scales, importance_view, code_bits)
    )
