"""Matrices on a device, in memory that NumPy or torch owns."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from nybble import _core
from nybble._frameworks import CPU, choose, device_name, framework_of, new_array
from nybble._matrix import QuantizedMatrix, handles_of

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, kw_only=True)
class Gate:
    """Makes a product give activation(gate) * up, and so half as many outputs as the matrix has rows.

    An "ungated" matrix has only up's rows, and gives activation(up).
    """

    rows: Literal["halves", "interleaved", "ungated"] = "halves"
    activation: Literal["silu", "gelu", "gelu_tanh", "clamped_swiglu", "squared_relu"] = "silu"
    limit: float = 7.0  # these two are only for clamped_swiglu, which is gpt-oss's
    sharpness: float = 1.702


def _gate_fields(gate: Gate) -> _core.Gate:
    rows = choose("the gate's rows", gate.rows, {"halves": 1, "interleaved": 2, "ungated": 3})
    activations = {"silu": 1, "gelu": 2, "gelu_tanh": 3, "clamped_swiglu": 4, "squared_relu": 5}
    return _core.Gate(rows, choose("the gate's activation", gate.activation, activations), gate.limit, gate.sharpness)


def device_index(device: str | torch.device) -> int:
    kind, _, index = str(device).partition(":")
    if kind not in ("cpu", "cuda") or not (index == "" or index.isdigit()):
        raise ValueError(f"the device is {str(device)!r}; use 'cpu', 'cuda' or 'cuda:N'")
    if kind == "cpu":
        return CPU
    if index:
        return int(index)
    import torch

    return torch.cuda.current_device() if torch.cuda.is_available() else 0


@functools.cache
def open_device(device: int) -> _core.Device:
    return _core.Device(device_name(device))


class PackedMatrix:
    """A matrix, or a stack of experts, in the layout of one device. Only `pack` and `pack_experts` make one."""

    def __init__(self, handle: _core.Packed, device: int, blob: Any, unchanged: bool) -> None:
        self._handle = handle
        self._device = device
        self._blob = blob
        self._unchanged = unchanged  # by any work that may still be running
        self._experts, self._n, self._k, self._outputs = handle.experts, handle.n, handle.k, handle.outputs

    @property
    def n(self) -> int:
        return self._n

    @property
    def k(self) -> int:
        return self._k

    @property
    def outputs(self) -> int:
        """n, or half of it with a gate's rows."""
        return self._outputs

    @property
    def experts(self) -> int:
        return self._experts

    @property
    def device(self) -> str:
        return device_name(self._device)

    def __repr__(self) -> str:
        return f"PackedMatrix(experts={self.experts}, n={self.n}, k={self.k}, device={self.device!r})"

    def expert(self, index: int) -> PackedMatrix:
        """One matrix of a stack, over the same memory. `matmul`, `unpack` and `dequantize` take no larger stack."""
        return PackedMatrix(self._handle.expert(index), self._device, self._blob, self._unchanged)

    def unpack(self) -> QuantizedMatrix:
        return QuantizedMatrix(self._handle.unpack(self._stream()))

    def dequantize(self, dtype: Any = np.float32) -> Any:
        """The weights, [n, k], on the same device: a NumPy array only for one of its types on the CPU."""
        weights = new_array((self.n, self.k), dtype, self._device)
        self._dequantize_into(weights)
        return weights

    def _dequantize_into(self, weights: Any) -> None:
        view = framework_of("the weights", weights).view("the weights", weights, self._device, None)
        self._handle.dequantize(view, self._stream())

    def _stream(self) -> int:
        if self._device == CPU:
            return 0
        import torch

        return int(torch.cuda.current_stream(self._device).cuda_stream)


def pack_experts(
    experts: Iterable[QuantizedMatrix], device: str | torch.device, *, gate: Gate | None = None
) -> PackedMatrix:
    """Matrices of one shape and format, as a stack. On a GPU the memory is torch's."""
    handles = handles_of(experts)
    index = device_index(device)
    size = _core.packed_bytes(handles, open_device(index))
    cache_line = 64
    if index == CPU:
        room = np.empty(size + cache_line, np.uint8)
        blob = room[-room.ctypes.data % cache_line :][:size]
    else:
        blob = new_array((size,), "uint8", index)
    framework = framework_of("the blob", blob)
    memory = framework.address(blob), size
    fields = None if gate is None else _gate_fields(gate)
    handle = _core.pack(handles, open_device(index), memory, framework.stream(index), fields)
    return PackedMatrix(handle, index, blob, unchanged=True)


def pack(matrix: QuantizedMatrix, device: str | torch.device, *, gate: Gate | None = None) -> PackedMatrix:
    """Lossless. On a GPU the memory is torch's."""
    return pack_experts([matrix], device, gate=gate)
