"""Matrices as named tensors, which no device's layout shows in.

Integer zero points are saved as compressed-tensors does. The other families add their arrays, and `weight_format`.
`weight_codes` has the bits of a code and whether it is a float, unless the shapes say that it is a 4- or 8-bit integer.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nybble._matrix import SUBSCALE_TYPES, Arrays, QuantizedMatrix

_ARRAYS = {
    "weight_scale": "scales",
    "weight_g_idx": "group_index",
    "weight_float_zero": "float_zeros",
    "weight_offset": "offsets",
    "weight_table": "table",
    "weight_subscale": "subscales",
    "weight_suboffset": "suboffsets",
}
REQUIRED = ("weight_packed", "weight_scale", "weight_shape")
NAMES = ("weight_packed", "weight_shape", "weight_zero_point", "weight_format", "weight_codes", *_ARRAYS)


def _as_tensor(array: NDArray[Any]) -> Tensor:
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.view(torch.bfloat16) if array.dtype == np.uint16 else tensor


def as_array(tensor: Tensor) -> NDArray[Any]:
    tensor = tensor.detach().cpu().contiguous()
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def _as_words(rows: NDArray[np.uint8]) -> NDArray[np.int32]:
    return np.ascontiguousarray(np.pad(rows, ((0, 0), (0, -rows.shape[1] % 4)))).view(np.int32)


def _transpose_codes(rows: NDArray[np.uint8], columns: int, bits: int) -> NDArray[np.uint8]:
    if bits == 4:
        nibbles = np.stack([rows & 15, rows >> 4], axis=-1).reshape(len(rows), -1)[:, :columns].T
        even = np.pad(nibbles, ((0, 0), (0, len(rows) % 2)))
        return np.asarray(even[:, ::2] | even[:, 1::2] << 4, np.uint8)
    codes = np.unpackbits(rows, 1, columns * bits, "little").reshape(len(rows), columns, bits)
    return np.packbits(codes.swapaxes(0, 1).reshape(columns, -1), 1, "little")


def _unsigned(rows: NDArray[np.uint8], arrays: Arrays) -> NDArray[np.uint8]:
    if not arrays.signed_codes:
        return rows
    signs = np.packbits(np.arange(1, 8 * rows.shape[1] + 1) % arrays.code_bits == 0, bitorder="little")
    return np.asarray(rows ^ signs, np.uint8)


def implied_bits(k: int, words: int) -> int:
    return 4 if words == -(-k // 8) else 8


def to_tensors(matrix: QuantizedMatrix) -> dict[str, Tensor]:
    arrays = matrix.wide_arrays()
    groups = (arrays.scales if arrays.subscales is None else arrays.subscales).shape[1]
    saved = {name: array for name, field in _ARRAYS.items() if (array := getattr(arrays, field)) is not None}
    saved["weight_packed"] = _as_words(_unsigned(arrays.codes, arrays))
    saved["weight_shape"] = np.array([matrix.n, matrix.k], np.int64)
    if arrays.zeros is not None:
        saved["weight_zero_point"] = _as_words(
            _transpose_codes(_unsigned(arrays.zeros, arrays), groups, arrays.code_bits)
        ).T
    if arrays.subscales is not None or arrays.group_size != _implied_group_size(matrix.k, groups):
        saved["weight_format"] = _format_of(arrays)
    if arrays.float_codes or arrays.code_bits != implied_bits(matrix.k, saved["weight_packed"].shape[1]):
        saved["weight_codes"] = np.array([arrays.code_bits, arrays.float_codes], np.int64)
    return {name: _as_tensor(array) for name, array in saved.items()}


def _format_of(arrays: Arrays) -> NDArray[np.int64]:
    return np.array([arrays.group_size, SUBSCALE_TYPES[arrays.subscale_type], arrays.scale_span, arrays.scales_divide])


def _implied_group_size(k: int, groups: int) -> int:
    return 0 if groups == 1 else -(-k // groups)


def from_tensors(tensors: Mapping[str, Tensor], group_size: int | None = None) -> QuantizedMatrix:
    saved = {name: as_array(tensor) for name, tensor in tensors.items()}
    n, k = saved["weight_shape"].tolist()
    fields: dict[str, Any] = {field: saved[name] for name, field in _ARRAYS.items() if name in saved}
    fields["group_size"] = _implied_group_size(k, saved["weight_scale"].shape[-1]) if group_size is None else group_size
    if "weight_format" in saved:
        fields["group_size"], subscale_type, fields["scale_span"], divide = saved["weight_format"].tolist()
        fields |= {"subscale_type": list(SUBSCALE_TYPES)[subscale_type], "scales_divide": bool(divide)}
    words = saved["weight_packed"]
    bits, is_float = map(int, saved.get("weight_codes", (implied_bits(k, words.shape[1]), False)))
    fields |= {"code_bits": bits, "float_codes": bool(is_float)}
    if "weight_zero_point" in saved:
        fields["zeros"] = _transpose_codes(np.ascontiguousarray(saved["weight_zero_point"].T).view(np.uint8), n, bits)
    return QuantizedMatrix(Arrays(k, words.view(np.uint8)[:, : (k * bits + 7) // 8], **fields))


def stack_to_tensors(matrices: Sequence[QuantizedMatrix]) -> dict[str, Tensor]:
    """Where one expert has a group index, all get one. Those with fewer groups are padded."""
    saved = [to_tensors(matrix) for matrix in matrices]
    names = dict.fromkeys(name for one in saved for name in one)
    if len({one.get("weight_subscale", one["weight_scale"]).shape for one in saved}) > 1:
        names |= {"weight_g_idx": None, "weight_format": None}
    for matrix, one in zip(matrices, saved, strict=True):
        if one.keys() != names.keys():
            arrays = matrix.wide_arrays()
            one.setdefault(
                "weight_g_idx", torch.arange(matrix.k, device="cpu").int() // (arrays.group_size or matrix.k)
            )
            one.setdefault("weight_format", _as_tensor(_format_of(arrays)))
    return {name: _padded_stack([one[name] for one in saved]) for name in names}


def _padded_stack(tensors: Sequence[Tensor]) -> Tensor:
    columns = max(tensor.shape[-1] for tensor in tensors)
    return torch.stack([torch.nn.functional.pad(tensor, (0, columns - tensor.shape[-1])) for tensor in tensors])


def stack_from_tensors(tensors: Mapping[str, Tensor]) -> list[QuantizedMatrix]:
    experts = [dict(zip(tensors, parts, strict=True)) for parts in zip(*tensors.values(), strict=True)]
    return [from_tensors(_without_padding(one) if "weight_g_idx" in one else one) for one in experts]


def _without_padding(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    groups = int(tensors["weight_g_idx"].max()) + 1
    span = int(tensors["weight_format"][2]) if "weight_format" in tensors else 1
    columns = dict.fromkeys(("weight_zero_point", "weight_subscale", "weight_suboffset"), groups)
    columns |= dict.fromkeys(("weight_scale", "weight_offset", "weight_float_zero"), -(-groups // (span or groups)))
    return {name: tensor[..., : columns.get(name)] for name, tensor in tensors.items()}
