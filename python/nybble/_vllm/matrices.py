"""vLLM's parameters as matrices. Every tensor here has a row for each output, unless it says otherwise."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from nybble._matrix import Arrays, QuantizedMatrix
from nybble.torch._saving import as_array, from_tensors

_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
_AWQ_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)


def integers(codes: Tensor, scales: Tensor, zeros: Tensor | None, bits: int) -> QuantizedMatrix:
    """As compressed-tensors has them: codes are packed along K, and zero points along N."""
    n, k = len(codes), codes.shape[1] * codes.itemsize * 8 // bits
    tensors = {"weight_packed": codes, "weight_scale": scales}
    tensors |= {"weight_shape": torch.tensor([n, k]), "weight_codes": torch.tensor([bits, 0])}
    return from_tensors(tensors if zeros is None else tensors | {"weight_zero_point": zeros})


def awq(codes: Tensor, scales: Tensor, zeros: Tensor) -> QuantizedMatrix:
    """All three have a column for each output, and are packed along those."""

    def by_output(words: Tensor) -> Tensor:
        return (words[..., None] >> words.new_tensor(_AWQ_SHIFTS) & 15).to(torch.uint8).flatten(1).T

    codes, zeros = by_output(codes), by_output(zeros)
    return integers(codes[:, ::2] | codes[:, 1::2] << 4, scales.T, zeros[::2] | zeros[1::2] << 4, 4)


def _with_subscales(codes: Tensor, subscales: Tensor, row_scales: Tensor, k: int, **kind: Any) -> QuantizedMatrix:
    scales = row_scales.float().reshape(-1, 1).expand(len(codes), 1)
    codes_array, subscales_array = as_array(codes.view(torch.uint8)), as_array(subscales.view(torch.uint8))
    return QuantizedMatrix(Arrays(k, codes_array, as_array(scales), subscales=subscales_array, scale_span=0, **kind))


def mxfp4(codes: Tensor, exponents: Tensor) -> QuantizedMatrix:
    k = 2 * codes.shape[1]
    return _with_subscales(codes, exponents, torch.ones(1), k, group_size=32, subscale_type="e8m0", table=_E2M1)


def nvfp4(codes: Tensor, subscales: Tensor, row_scales: Tensor) -> QuantizedMatrix:
    k = 2 * codes.shape[1]
    return _with_subscales(codes, subscales, row_scales, k, group_size=16, subscale_type="e4m3", table=_E2M1)


def mxfp8(codes: Tensor, exponents: Tensor) -> QuantizedMatrix:
    kind = {"group_size": 32, "subscale_type": "e8m0", "code_bits": 8, "float_codes": True}
    return _with_subscales(codes, exponents, torch.ones(1), codes.shape[1], **kind)


def fp8(codes: Tensor, scales: Tensor, group_size: int) -> QuantizedMatrix:
    arrays = as_array(codes.view(torch.uint8)), as_array(scales.float())
    return QuantizedMatrix(Arrays(codes.shape[1], *arrays, group_size=group_size, code_bits=8, float_codes=True))
