"""Layers of experts. vLLM's own method makes and loads the parameters, and a subclass of it packs and multiplies."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, UnquantizedFusedMoEMethod

from nybble._matrix import QuantizedMatrix
from nybble._packed import Gate
from nybble._vllm import log, matrices, settings, shards
from nybble._vllm.blobs import Blob
from nybble._vllm.dense import device_refusal

_MXFP4_GROUP = 32
_GPT_OSS = "GptOssMxfp4MoEMethod"
_W4A8 = "CompressedTensorsW4A8Fp8MoEMethod"


@dataclass(frozen=True)
class _Stack:
    """How a method keeps one projection of all experts."""

    read: Callable[..., QuantizedMatrix]  # from the method, and one expert's part of each parameter
    names: tuple[str, ...]  # after w13_ or w2_, the codes first. Any that a layer lacks is read as None
    kept: tuple[str, ...] = ()  # further ones, which are too small to be worth emptying
    alignment: int = 1  # of a shard's intermediate size


def _gptq(method: Any, codes: Tensor, scales: Tensor, _zeros: Tensor) -> QuantizedMatrix:
    return matrices.integers(codes.T.contiguous(), scales.T, None, method.quant_config.weight_bits)  # always symmetric


def _wna16(method: Any, codes: Tensor, scales: Tensor, zeros: Tensor | None) -> QuantizedMatrix:
    return matrices.integers(codes, scales, zeros, _bits(method))


def _nvfp4(codes: Tensor, subscales: Tensor, part_scales: Tensor) -> QuantizedMatrix:
    """The gate and up have a scale each."""
    return matrices.nvfp4(codes, subscales, part_scales.repeat_interleave(len(codes) // part_scales.numel()))


_COMPRESSED = _Stack(_wna16, ("weight_packed", "weight_scale", "weight_zero_point"))
_MXFP4 = _Stack(lambda _, *parts: matrices.mxfp4(*parts), ("weight", "weight_scale"), alignment=_MXFP4_GROUP)
_PACKED_MXFP4 = _Stack(_MXFP4.read, ("weight_packed", "weight_scale"), alignment=_MXFP4_GROUP)
_STACKS = {
    "AutoGPTQMoEMethod": _Stack(_gptq, ("qweight", "scales", "qzeros")),
    "AutoAWQMoEMethod": _Stack(lambda _, *parts: matrices.awq(*parts), ("qweight", "scales", "qzeros")),
    "MoeWNA16Method": _Stack(_wna16, ("qweight", "scales", "qzeros")),
    "CompressedTensorsWNA16MoEMethod": _COMPRESSED,
    _W4A8: _COMPRESSED,
    _GPT_OSS: _MXFP4,
    "Mxfp4MoEMethod": _MXFP4,
    "PackedMxfp4MoEMethod": _PACKED_MXFP4,
    "CompressedTensorsW4A4Mxfp4MoEMethod": _PACKED_MXFP4,
    "ModelOptNvFp4FusedMoE": _Stack(lambda _, *parts: _nvfp4(*parts), ("weight", "weight_scale"), ("weight_scale_2",)),
    "CompressedTensorsW4A4Nvfp4MoEMethod": _Stack(
        lambda _, codes, subscales, divisors: _nvfp4(codes, subscales, 1 / divisors),
        ("weight_packed", "weight_scale"),
        ("weight_global_scale",),
    ),
}

_GATES = {
    "silu": Gate(),
    "gelu": Gate(activation="gelu"),
    "gelu_tanh": Gate(activation="gelu_tanh"),
    "silu_no_mul": Gate(rows="ungated"),
    "gelu_no_mul": Gate(rows="ungated", activation="gelu"),
    "gelu_tanh_no_mul": Gate(rows="ungated", activation="gelu_tanh"),
    "relu2_no_mul": Gate(rows="ungated", activation="squared_relu"),
}


def _bits(method: Any) -> int:
    return int(getattr(method, "num_bits", None) or getattr(getattr(method, "quant_config", None), "weight_bits", 4))


def _gate_of(method: Any, layer: Any) -> Gate | None:
    name, limit = layer.activation.value, layer.swiglu_limit
    if name == "swigluoai" and type(method).__name__ == _GPT_OSS:
        return Gate(rows="interleaved", activation="clamped_swiglu")
    if name == "swigluoai_uninterleave" and limit is not None and layer.swiglu_beta == 1:
        return Gate(activation="clamped_swiglu", limit=limit, sharpness=layer.swiglu_alpha or 1)
    is_plain = limit is None and layer.swiglu_alpha in (None, 1) and not layer.swiglu_beta
    return _GATES.get(name) if is_plain else None


def _refusal(method: Any, layer: Any) -> str | None:
    config, name = layer.moe_config, type(method).__name__
    parallel = config.moe_parallel_config
    if name not in _STACKS or _bits(method) not in (4, 8) or max(getattr(method, "group_size", 0), 0) % 16 != 0:
        return f"it does not read these weights of {name}"
    if _gate_of(method, layer) is None:
        return f"it lacks this form of the activation {layer.activation.value}"
    if name != _GPT_OSS and config.intermediate_size_per_partition % _STACKS[name].alignment != 0:
        return "the shards cut a group"
    reasons = {
        "this rank has none": config.num_local_experts == 0,
        "they have LoRA adapters": config.is_lora_enabled,
        "EPLB moves them between ranks": parallel.enable_eplb,
        f"--moe-backend is {config.moe_backend}": config.moe_backend != "auto",
        f"tokens reach them by {parallel.all2all_backend}": parallel.use_all2all_kernels
        and not parallel.use_ag_rs_all2all_kernels,
        "this GPU multiplies FP4 by FP4": "fp4" in name.lower() and _has_fp4_tensor_cores(),
    }
    return next((reason for reason, holds in reasons.items() if holds), None) or device_refusal()


def _has_fp4_tensor_cores() -> bool:
    return torch.cuda.is_available() and torch.cuda.get_device_capability()[0] >= 10


class NybbleExperts(FusedMoEMethodBase):  # type: ignore[misc]
    """It comes before vLLM's class among the bases."""

    is_monolithic = False  # vLLM routes
    supports_eplb = False
    supports_pre_processed_weights = False
    accepts_quantized_input = False
    skip_forward_padding = False
    has_unpadded_output = False

    def start(self, gate: Gate | None) -> None:
        name = type(self).__name__
        self.experts_cls = NybbleExperts  # which vLLM's log names
        self._stack, self._gate, self._blobs = _STACKS[name], gate, {"w13": Blob(), "w2": Blob()}
        self._activations = settings.activations(name == _W4A8)
        self._batch_invariant = bool(envs.VLLM_BATCH_INVARIANT)

    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, *_: Any, **__: Any
    ) -> tuple[int, int]:
        alignment = self._stack.alignment
        return hidden_size, -(-intermediate_size_per_partition // alignment) * alignment

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """That is for vLLM's own kernels."""

    def process_weights_after_loading(self, layer: Any) -> None:
        for projection, blob in self._blobs.items():
            found = [getattr(layer, f"{projection}_{name}", None) for name in (*self._stack.names, *self._stack.kept)]
            found = [None if one is None or one.numel() == 0 else one for one in found]
            stack = [
                self._stack.read(self, *(None if one is None else one.data[expert] for one in found))
                for expert in range(layer.local_num_experts)
            ]
            spent = [one for one in found[: len(self._stack.names)] if one is not None]
            blob.pack(stack, self._gate if projection == "w13" else None, spent)
        # GPTQ's method makes biases whether or not there are any.
        self._has_biases = layer.moe_config.has_bias or bool(layer._loaded_expert_biases)
        self._intermediate = stack[0].k
        log.takes(layer.layer_name, f"{len(stack)} experts with {stack[0].k} hidden values")

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any,
        shared_experts_input: Any,
    ) -> Tensor:
        """vLLM runs the shared experts itself. The id -1, of padding and of another rank's experts, adds nothing."""
        ids = topk_ids if layer.expert_map is None else layer.expert_map[topk_ids].masked_fill_(topk_ids < 0, -1)
        stacks = []
        for projection, blob in self._blobs.items():
            bias = getattr(layer, f"{projection}_bias", None) if self._has_biases else None
            stacks += [getattr(layer, f"{projection}_{self._stack.names[0]}"), blob.descriptor, bias]
        options = layer.apply_router_weight_on_input, self._batch_invariant, self._activations
        y: Tensor = torch.ops.nybble.expert_block(x, ids, topk_weights, *stacks, self._intermediate, "", *options)
        return y


@functools.cache
def _subclass(of_vllm: type) -> type:
    return type(of_vllm.__name__, (NybbleExperts, of_vllm), {})  # vLLM's loader goes by the name


def take(method: Any, layer: Any) -> Any:
    if isinstance(method, UnquantizedFusedMoEMethod):
        return method
    if reason := _refusal(method, layer):
        log.leaves("experts", reason)
        return method
    if _STACKS[type(method).__name__] is _COMPRESSED:
        shards.refine_experts(method, layer)
    method.__class__ = _subclass(method.__class__)
    method.start(_gate_of(method, layer))
    return method
