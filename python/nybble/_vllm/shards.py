"""Shards of K that cut a group.

vLLM divides scales among the ranks only in whole groups. So it is told of finer groups, which divide the shard, and
each scale and zero point is repeated for those as it is loaded. No weight changes.
"""

from __future__ import annotations

import copy
import functools
import math
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.linear import RowParallelLinear
from vllm.model_executor.layers.quantization.auto_awq import AutoAWQLinearMethod, AutoAWQMarlinLinearMethod
from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQLinearMethod
from vllm.model_executor.layers.quantization.compressed_tensors import schemes

_LEAST_GROUP = 16


def _repeats(group_size: int, inputs: int) -> int:
    """How many finer groups each becomes."""
    finer = math.gcd(group_size, inputs)
    return group_size // finer if group_size > 0 and finer % _LEAST_GROUP == 0 else 1


def refine_linear(method: Any, layer: Any) -> Any:
    if not isinstance(layer, RowParallelLinear) or layer.input_size_per_partition == layer.input_size:
        return method
    if isinstance(getattr(layer, "scheme", None), (schemes.CompressedTensorsWNA16, schemes.CompressedTensorsW4A8Fp8)):
        settings = layer.scheme
    elif isinstance(method, (AutoGPTQLinearMethod, AutoAWQLinearMethod, AutoAWQMarlinLinearMethod)):
        settings = copy.copy(method.quant_config)
    else:
        return method
    if (repeats := _repeats(settings.group_size, layer.input_size_per_partition)) == 1:
        return method

    if isinstance(method, AutoAWQLinearMethod):  # which vLLM chose because of the cut, and which has no kernels
        method = AutoAWQMarlinLinearMethod(settings)
    if settings is not getattr(layer, "scheme", None):
        method.quant_config = settings
    groups, load = -(-layer.input_size // settings.group_size), layer.weight_loader_v2
    settings.group_size //= repeats

    @functools.wraps(load)
    def load_finer(param: Any, loaded_weight: Tensor) -> None:
        if hasattr(param, "input_dim") and loaded_weight.shape[param.input_dim] == groups:
            loaded_weight = loaded_weight.repeat_interleave(repeats, param.input_dim)
        load(param, loaded_weight)

    layer.weight_loader_v2 = load_finer
    return method


def refine_experts(method: Any, layer: Any) -> None:
    """For compressed-tensors. With GPTQ and AWQ, vLLM does this itself."""
    if (repeats := _repeats(method.group_size, layer.moe_config.intermediate_size_per_partition)) == 1:
        return
    method.group_size //= repeats
    load = layer.weight_loader

    @functools.wraps(load)
    def load_finer(param: Any, loaded_weight: Tensor, weight_name: str, *place: Any, **options: Any) -> Any:
        if weight_name.endswith(("weight_scale", "weight_zero_point")):
            loaded_weight = loaded_weight.repeat_interleave(repeats, -1)
        return load(param, loaded_weight, weight_name, *place, **options)

    layer.weight_loader = load_finer
