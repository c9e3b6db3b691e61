"""Kernels for vLLM's linear layers, one for each of its families of weights."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.layers.quantization.utils import quant_utils
from vllm.platforms import current_platform
from vllm.scalar_type import scalar_types

from nybble._matrix import QuantizedMatrix
from nybble._packed import Gate, device_index, open_device
from nybble._vllm import gate, log, matrices, settings
from nybble._vllm.blobs import Blob

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_FP8 = torch.float8_e4m3fn
_FP8_BLOCK = 128


def device_refusal() -> str | None:
    try:
        open_device(device_index(current_platform.device_type))
    except (RuntimeError, ValueError) as error:
        return str(error)
    return None


class _Kernel:
    """What they share. It comes before vLLM's class among the bases."""

    config: Any
    _codes = "weight"
    _spent: tuple[str | None, ...] = ("weight_scale",)

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._blob = Blob()
        self._gate: Gate | None = None
        self._activations = settings.activations(self._asks_for_fp8())
        self._batch_invariant = bool(envs.VLLM_BATCH_INVARIANT)

    @classmethod
    def _refusal(cls, config: Any) -> str | None:
        return None

    def _asks_for_fp8(self) -> bool:
        return False

    def _read(self, layer: Any) -> QuantizedMatrix:
        raise NotImplementedError

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        return True, None  # can_implement opens the device, and says why it could not

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def executed_activation_key(cls, activation_quant_key: Any) -> Any:
        return None

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        if reason := cls._refusal(config) or device_refusal():
            log.leaves("some layers", reason)
        return reason is None, reason

    def process_weights_after_loading(self, layer: Any) -> None:
        matrix = self._read(layer)
        self._gate = self._gate or gate.take_activation(layer)
        self._outputs = matrix.n // 2 if self._gate else matrix.n
        found = (getattr(layer, name or "", None) for name in (self._codes, *self._spent))
        self._blob.pack([matrix], self._gate, list(dict.fromkeys(one for one in found if one is not None)))
        what = f"{matrix.n} outputs and {matrix.k} inputs{', with its activation' if self._gate else ''}"
        log.takes(getattr(layer, "prefix", "") or type(layer).__name__, what)

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        packed = getattr(layer, self._codes), self._blob.descriptor, self._outputs
        y: Tensor = torch.ops.nybble.linear(x, *packed, bias, "", self._batch_invariant, self._activations)
        return y


class NybbleLinearKernel(_Kernel, kernels.MPLinearKernel):  # type: ignore[misc]
    """Integers of 4 and 8 bits."""

    w_zp_name: Any

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._codes, self._spent = self.w_q_name, (self.w_s_name, self.w_zp_name)
        if not self.config.zero_points:
            self.w_zp_name = None  # or GPTQ's method deletes that parameter, and a reload then fails for lack of it

    @classmethod
    def get_min_capability(cls) -> int:
        return 75

    @classmethod
    def _refusal(cls, config: Any) -> str | None:
        if config.act_type not in (*_FLOATS, _FP8) or config.out_type not in (None, *_FLOATS):
            return f"the activations are {config.act_type}, and must be floats"
        types = [scalar_types.uint4, scalar_types.uint8]
        if not config.zero_points:
            # With FP8 activations, vLLM says int4 of codes that are stored as uint4b8.
            types = [scalar_types.uint4b8, scalar_types.uint8b128] + [scalar_types.int4] * (config.act_type == _FP8)
        if config.weight_type not in types:
            return f"the weights are {config.weight_type}, {'with' if config.zero_points else 'without'} zero points"
        inputs = config.partition_weight_shape[0]
        if config.group_size not in (-1, inputs) and (config.group_size % 16 != 0 or inputs % config.group_size != 0):
            return f"groups of {config.group_size} must be a multiple of 16, and divide the {inputs} inputs"
        return None

    def _asks_for_fp8(self) -> bool:
        return bool(self.config.act_type == _FP8)

    def _read(self, layer: Any) -> QuantizedMatrix:
        def by_output(name: str) -> Tensor:
            parameter = getattr(layer, name)
            return (parameter.data if parameter.output_dim == 0 else parameter.data.T).contiguous()  # type: ignore[no-any-return]

        zeros = by_output(self.w_zp_name) if self.config.zero_points else None
        bits = self.config.weight_type.size_bits
        return matrices.integers(by_output(self.w_q_name), by_output(self.w_s_name), zeros, bits)


class NybbleFp8Kernel(_Kernel, kernels.Fp8LinearKernel):  # type: ignore[misc]
    """FP8 weights with 16-bit activations."""

    _spent = ("weight_scale", "weight_scale_inv")

    @classmethod
    def _refusal(cls, config: Any) -> str | None:
        if envs.VLLM_BATCH_INVARIANT:
            return "under VLLM_BATCH_INVARIANT, vLLM may read FP8 weights by itself"
        known = quant_utils.kFp8StaticTensorSym, quant_utils.kFp8StaticChannelSym, quant_utils.kFp8Static128BlockSym
        return None if config.weight_quant_key in known else f"the weights are {config.weight_quant_key}"

    def _read(self, layer: Any) -> QuantizedMatrix:
        codes = layer.weight.data
        if self.config.weight_quant_key != quant_utils.kFp8Static128BlockSym:
            return matrices.fp8(codes.T, layer.weight_scale.data.reshape(-1, 1).expand(codes.shape[1], 1), 0)
        scales = (layer.weight_scale_inv if hasattr(layer, "weight_scale_inv") else layer.weight_scale).data.float()
        return matrices.fp8(codes, scales.repeat_interleave(_FP8_BLOCK, 0)[: len(codes)], _FP8_BLOCK)

    def apply_scaled_mm(self, **_: Any) -> Tensor:
        raise TypeError("this kernel takes activations that are not quantized")


class NybbleMxfp8Kernel(_Kernel, kernels.Mxfp8LinearKernel):  # type: ignore[misc]
    @classmethod
    def _supports_quant_scheme(cls, weight_key: Any, activation_key: Any) -> bool:
        return bool(weight_key == quant_utils.kMxfp8Static)

    def _read(self, layer: Any) -> QuantizedMatrix:
        return matrices.mxfp8(layer.weight.data, layer.weight_scale.data)


class NybbleMxfp4Kernel(_Kernel, kernels.MxFp4LinearKernel):  # type: ignore[misc]
    @classmethod
    def _supports_quant_scheme(cls, weight_key: Any, activation_key: Any) -> bool:
        return bool(weight_key == quant_utils.kMxfp4Static)

    def _asks_for_fp8(self) -> bool:
        return getattr(self.config.activation_quant_key, "dtype", None) == _FP8

    def _read(self, layer: Any) -> QuantizedMatrix:
        return matrices.mxfp4(layer.weight.data, layer.weight_scale.data)


class NybbleNvfp4Kernel(_Kernel, kernels.NvFp4LinearKernel):  # type: ignore[misc]
    part_scales: Tensor | None = None  # one for each of the layers that vLLM has fused

    def _read(self, layer: Any) -> QuantizedMatrix:
        scales = layer.weight_global_scale.data
        if self.part_scales is not None and len(self.part_scales) == len(layer.logical_widths):
            scales = self.part_scales.repeat_interleave(torch.tensor(layer.logical_widths))
        return matrices.nvfp4(layer.weight.data, layer.weight_scale.data, scales)


KERNELS = NybbleLinearKernel, NybbleFp8Kernel, NybbleMxfp8Kernel, NybbleMxfp4Kernel, NybbleNvfp4Kernel


def take_nvfp4(method: Any) -> Any:
    """Lets nybble stand in for the NVFP4 kernels with 16-bit activations, once vLLM has chosen one of them."""
    backends = get_current_vllm_config().kernel_config
    if backends.linear_backend != "auto" or backends.linear_backend_per_quant:
        return method
    process = method.process_weights_after_loading

    def process_with_nybble(layer: Any) -> None:
        holder = getattr(layer, "scheme", None) or method
        chosen = getattr(holder, "kernel", None)
        is_rival = type(chosen) in (kernels.MarlinNvFp4LinearKernel, kernels.HummingNvFp4LinearKernel)
        if is_rival and NybbleNvfp4Kernel.can_implement(holder.kernel.config)[0]:
            holder.kernel = chosen = NybbleNvfp4Kernel(holder.kernel.config)
        if isinstance(chosen, NybbleNvfp4Kernel):
            chosen.part_scales = _part_scales(holder, layer)
        process(layer)

    method.process_weights_after_loading = process_with_nybble
    return method


def _part_scales(holder: Any, layer: Any) -> Tensor | None:
    """vLLM is about to give all parts the largest of them, which is wrong where they differ."""
    if type(holder).__name__ == "CompressedTensorsW4A4Fp4":
        return layer.weight_global_scale.data.cpu().reciprocal()  # type: ignore[no-any-return]
    return layer.weight_scale_2.data.cpu().clone() if hasattr(layer, "weight_scale_2") else None
