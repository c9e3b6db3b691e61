"""The few calls of nybble's C interface that these tests need, from the build folder that NYBBLE_BUILD names."""

import ctypes
import os
from ctypes import byref, c_bool, c_char_p, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np
import torch

BUILD = Path(os.environ.get("NYBBLE_BUILD", "build")).resolve()
F32 = 1
CONTIGUOUS = -(2**63)

_library = ctypes.CDLL(BUILD / "libnybble.so")
_library.nybble_last_error.restype = c_char_p


def _fields(kind, names):
    return [(name, kind) for name in names.split()]


class View(ctypes.Structure):
    _fields_ = [
        ("struct_size", c_size_t),
        ("data", c_void_p),
        ("dtype", c_int32),
        *_fields(c_int64, "rows columns row_stride"),
        ("offset", c_size_t),
    ]


class Arrays(ctypes.Structure):
    _fields_ = [
        ("struct_size", c_size_t),
        *_fields(c_int64, "n k group_size groups"),
        ("scale_type", c_int32),
        ("signed_codes", c_bool),
        *_fields(c_void_p, "codes scales zeros float_zeros offsets table group_index"),
        ("code_row_stride", c_int64),
        ("subscale_type", c_int32),
        *_fields(c_void_p, "subscales suboffsets"),
        ("scale_span", c_int64),
        ("scales_divide", c_bool),
        ("unused", c_bool * 7),
        ("code_bits", c_int32),
        ("float_codes", c_bool),
    ]


class CheckpointInfo(ctypes.Structure):
    _fields_ = [
        ("struct_size", c_size_t),
        *_fields(c_char_p, "writer problem"),
        ("warnings", ctypes.POINTER(c_char_p)),
        ("warning_count", c_size_t),
    ]


def _call(name, *arguments):
    if getattr(_library, f"nybble_{name}")(*arguments) != 0:
        raise RuntimeError(_library.nybble_last_error().decode())


def _make(name, *arguments):
    handle = c_void_p()
    _call(name, *arguments, byref(handle))
    return handle


def _receive(shape, name, *arguments):
    values = np.empty(shape, np.float32)
    _call(name, *arguments, byref(View(ctypes.sizeof(View), values.ctypes.data, F32, *shape, CONTIGUOUS, 0)), None)
    return values


def _open(path):
    """No writer's own files may draw a warning."""
    checkpoint = _make("checkpoint_open", bytes(path))
    info = CheckpointInfo(ctypes.sizeof(CheckpointInfo))
    _call("checkpoint_describe", checkpoint, byref(info))
    assert info.warnings[: info.warning_count] == []
    return checkpoint, info


def writer_of(path):
    return (_open(path)[1].writer or b"").decode()


def layer_weights(path, shape, name="layer", expert=0):
    checkpoint, _ = _open(path)
    matrix = _make("checkpoint_expert", checkpoint, name.encode(), c_int64(expert), None)
    return _receive(shape, "matrix_dequantize", matrix)


def dense_weights(path, shape, name="layer"):
    return _receive(shape, "checkpoint_read_tensor", _make("checkpoint_open", bytes(path)), name.encode())


def assert_reads_as(path, expected, **where):
    """Where a package dequantizes only to 16 bits, nybble's f32 weights are rounded to that type."""
    ours = torch.from_numpy(layer_weights(path, tuple(expected.shape), **where))
    torch.testing.assert_close(ours.to(expected.dtype), expected, rtol=0, atol=0)


def array_weights(shape, group_size, code_row_stride, code_bits=4, **arrays):
    pointers = {name: array.ctypes.data for name, array in arrays.items()}
    sizes = {"group_size": group_size, "code_row_stride": code_row_stride, "scale_span": 1, "code_bits": code_bits}
    described = Arrays(ctypes.sizeof(Arrays), *shape, scale_type=F32, **sizes, **pointers)
    return _receive(shape, "matrix_dequantize", _make("matrix_create", byref(described)))
