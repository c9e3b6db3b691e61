"""Where nybble joins vLLM: its lists of kernels, the function that gives a layer its method, and torch's modules."""

from __future__ import annotations

import dataclasses
import inspect
from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.layers import linear, vocab_parallel_embedding
from vllm.model_executor.layers.fused_moe import routed_experts
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.quantization import resolve_quant_method
from vllm.platforms import PlatformEnum

from nybble._core import version
from nybble._vllm import blobs, dense, experts, gate, norms, settings, shards

_FIELDS = "full_weight_shape partition_weight_shape weight_type act_type group_size zero_points out_type"
_SIGNATURES = {
    (kernels.MPLinearKernel, "__init__"): "self c w_q_param_name w_s_param_name w_zp_param_name",
    (kernels.MPLinearKernel, "process_weights_after_loading"): "self layer",
    (kernels.MPLinearKernel, "apply_weights"): "self layer x bias",
    (FusedMoEMethodBase, "apply"): "self layer x topk_weights topk_ids shared_experts shared_experts_input",
}
_watches: list[torch.utils.hooks.RemovableHandle] = []


def _require_known_interface() -> None:
    """A field or an argument that is new might change what the weights mean."""
    changed = {field.name for field in dataclasses.fields(kernels.MPLinearLayerConfig)} ^ set(_FIELDS.split())
    for kernel in dense.KERNELS:
        changed |= kernel.__abstractmethods__
    for (owner, name), parameters in _SIGNATURES.items():
        if " ".join(inspect.signature(getattr(owner, name)).parameters) != parameters:
            changed.add(name)
    if changed:
        raise TypeError(f"its kernels differ in {', '.join(sorted(changed))}")


def _resolve(config: Any, layer: Any, prefix: str) -> Any:
    method = resolve_quant_method(config, layer, prefix)
    if method is None:
        return None
    if isinstance(layer, routed_experts.RoutedExperts):
        return experts.take(method, layer)
    return dense.take_nvfp4(shards.refine_linear(method, layer))


def _on_submodule(parent: torch.nn.Module, _name: str, child: torch.nn.Module | None) -> None:
    """Early in the building of a model: one from transformers has its compiler before it has a layer of vLLM's."""
    config = get_current_vllm_config_or_none()
    if config is None or config.quant_config is None:
        return
    norms.add_pass(config)
    if config.lora_config is None:  # an adapter adds to the sums before the activation
        gate.note_parent(parent, child)


def install() -> None:
    """Nothing is changed until everything has been found."""
    _require_known_interface()
    is_preferred, activations = settings.is_preferred(), settings.activations()
    # Each kernel, its list, and the one to precede there. Those that come earlier multiply in the weights' own type.
    places = [
        (dense.NybbleLinearKernel, kernels._POSSIBLE_KERNELS, None),
        (dense.NybbleFp8Kernel, kernels._POSSIBLE_WFP8A16_KERNELS, None),
        (dense.NybbleMxfp4Kernel, kernels._POSSIBLE_MXFP4_KERNELS, kernels.MarlinMxFp4LinearKernel),
        (dense.NybbleMxfp8Kernel, kernels._POSSIBLE_MXFP8_KERNELS, kernels.MarlinMxfp8LinearKernel),
    ]

    # vLLM keys its compiled models by these, once it has loaded the weights. Such a model names its kernels and
    # holds their descriptors.
    key = f"{is_preferred} {activations} {version}"
    envs.environment_variables["NYBBLE_VLLM"] = lambda: f"{key} {blobs.packings.hexdigest()}"

    # The first kernel that accepts a layer gets it, and register_linear_kernel can only append.
    for kernel, by_platform, rival in places:
        for platform in (PlatformEnum.CUDA, PlatformEnum.CPU):
            others = [other for other in by_platform.get(platform, []) if other is not kernel]
            place = others.index(rival) if rival in others else 0
            others.insert(place if is_preferred else len(others), kernel)
            by_platform[platform] = others

    # Experts have no such list, and NVFP4 passes its own by. Shards must be refined before their parameters are made.
    for module in (linear, routed_experts, vocab_parallel_embedding):
        module.resolve_quant_method = _resolve if is_preferred else resolve_quant_method
    while _watches:
        _watches.pop().remove()
    if is_preferred:
        _watches.append(torch.nn.modules.module.register_module_module_registration_hook(_on_submodule))
