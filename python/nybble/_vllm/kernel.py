"""A mixed-precision linear kernel. vLLM creates, shards and loads the parameters; this packs and multiplies them."""

from __future__ import annotations

import dataclasses
import hashlib
import inspect
import re
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.logger import init_logger
from vllm.model_executor.kernels.linear import MPLinearKernel, MPLinearLayerConfig
from vllm.platforms import current_platform
from vllm.scalar_type import scalar_types

from nybble._matrix import QuantizedMatrix
from nybble._packed import device_index, open_device
from nybble.torch import Linear
from nybble.torch._blobs import mark_unchanged
from nybble.torch._saving import from_tensors

_logger = init_logger("vllm.nybble")

# Of every layer that this process has packed. A descriptor depends on the weights, and on nybble's build.
packings = hashlib.sha256()

_FIELDS = {"full_weight_shape", "partition_weight_shape", "weight_type", "act_type", "group_size", "zero_points"}
_OPTIONAL_FIELDS = {"out_type", "has_g_idx"}
_METHODS = {
    "can_implement": ["c", "config"],
    "process_weights_after_loading": ["self layer"],
    "apply_weights": ["self layer x bias"],
    "_transform_param": ["self layer name fn"],
    "__init__": [f"self c w_q_param_name w_s_param_name w_zp_param_name{more}" for more in ("", " w_gidx_param_name")],
}


def require_known_interface() -> None:
    """A field or an argument that is new might change what the weights mean."""
    fields = {field.name for field in dataclasses.fields(MPLinearLayerConfig)}
    changed = set(NybbleLinearKernel.__abstractmethods__) | ((fields - _OPTIONAL_FIELDS) ^ _FIELDS)
    for name, forms in _METHODS.items():
        if " ".join(inspect.signature(getattr(MPLinearKernel, name)).parameters) not in forms:
            changed.add(name)
    if changed:
        raise TypeError(f"its linear kernels differ in {', '.join(sorted(changed))}")


def _has_act_order(config: MPLinearLayerConfig) -> bool:
    return bool(getattr(config, "has_g_idx", False))  # later versions of vLLM have dropped it


def _refusal(config: MPLinearLayerConfig) -> str | None:
    if config.weight_type != (scalar_types.uint4 if config.zero_points else scalar_types.uint4b8):
        return f"the weights are {config.weight_type}, {'with' if config.zero_points else 'without'} zero points"
    is_float = config.act_type in (torch.float16, torch.bfloat16, torch.float32)
    if not is_float or getattr(config, "out_type", None) not in (None, config.act_type):
        return f"the activations are {config.act_type}, and must be floats of the result's type"
    if config.group_size not in (-1, config.full_weight_shape[0]):
        inputs = config.partition_weight_shape[0]
        if config.group_size % 16 != 0 or (inputs % config.group_size != 0 and not _has_act_order(config)):
            return f"groups of {config.group_size} must be a multiple of 16, and divide the {inputs} inputs"
    try:
        open_device(device_index(current_platform.device_type))
    except (RuntimeError, ValueError) as error:
        return str(error)
    return None


def _by_output(parameter: Any) -> Tensor:
    return (parameter.data if parameter.output_dim == 0 else parameter.data.T).contiguous()  # type: ignore[no-any-return]


class NybbleLinearKernel(MPLinearKernel):  # type: ignore[misc]
    _descriptor = ""

    @classmethod
    def get_min_capability(cls) -> int:
        return 75 if current_platform.is_cuda() else -1

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def can_implement(cls, c: MPLinearLayerConfig) -> tuple[bool, str | None]:
        if reason := _refusal(c):
            _logger.info_once("nybble leaves some layers to other kernels: %s", reason)
        return reason is None, reason

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        matrix = self._read(layer)
        packed = Linear(matrix, device=getattr(layer, self.w_q_name).device)
        self._adopt(packed._descriptor)
        self._batch_invariant = bool(envs.VLLM_BATCH_INVARIANT)

        # Every parameter keeps its name, by which vLLM's LoRA code finds the layer's device.
        self._transform_param(layer, self.w_q_name, lambda _: packed.weight)
        blob = getattr(layer, self.w_q_name)
        vars(blob).pop("_vllm_is_uva_offloaded", None)  # it is on the GPU now, and vLLM offloads it only without this
        mark_unchanged(blob, self._descriptor)
        for name in (self.w_s_name, self.w_zp_name, getattr(self, "w_gidx_name", None)):
            self._transform_param(layer, name, lambda old: old.data.new_empty(0))

        kind = re.sub(r"\.\d+\.", ".*.", getattr(layer, "prefix", "") or type(layer).__name__)
        _logger.info_once("nybble takes %s, of %d outputs and %d inputs", kind, matrix.n, matrix.k)

    def _adopt(self, descriptor: str) -> None:
        """Compiled models and CUDA graphs have the descriptor built in."""
        if self._descriptor not in ("", descriptor):
            raise ValueError(
                "the reloaded weights pack otherwise than those that vLLM started with; restart it with them"
            )
        if not self._descriptor:
            packings.update(descriptor.encode())
        self._descriptor = descriptor

    def apply_weights(self, layer: torch.nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        blob, outputs = getattr(layer, self.w_q_name), self.config.partition_weight_shape[1]
        y: Tensor = torch.ops.nybble.linear(
            x, blob, self._descriptor, outputs, bias, "", self._batch_invariant, "int16"
        )
        return y

    # With the outputs first, the parameters of all three formats are those of compressed-tensors.
    def _read(self, layer: torch.nn.Module) -> QuantizedMatrix:
        k, n = self.config.partition_weight_shape
        tensors = {
            "weight_shape": torch.tensor([n, k]),
            "weight_packed": _by_output(getattr(layer, self.w_q_name)),
            "weight_scale": _by_output(getattr(layer, self.w_s_name)),
        }
        if self.config.zero_points:
            tensors["weight_zero_point"] = _by_output(getattr(layer, self.w_zp_name))
        if _has_act_order(self.config):
            tensors["weight_g_idx"] = getattr(layer, self.w_gidx_name).data
        return from_tensors(tensors, max(self.config.group_size, 0))
