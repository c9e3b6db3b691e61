"""A graph repeats kernels and runs no Python. So it may stand only for known code, while nothing has changed."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import module as modules
from transformers import PreTrainedConfig

_KNOWN_PACKAGES = ("torch", "transformers", "kernels", "peft", "nybble")
_VALUES = frozenset((bool, int, float, str, type(None), torch.dtype, torch.device))


def _is_known(code: Any) -> bool:
    """By where it was written, since a wrapper copies the `__module__` of what it wraps."""
    name: str = code.__module__ if isinstance(code, type) else getattr(code, "__globals__", {}).get("__name__", "")
    return name.partition(".")[0] in _KNOWN_PACKAGES


def _runs_known_code(module: torch.nn.Module) -> bool:
    if "forward" in vars(module) or module._compiled_call_impl is not None or module._forward_pre_hooks:
        return False
    # transformers leaves hooks of its own behind, which act only in a call that asks for hidden states or gradients.
    own_hooks = all(
        getattr(hook, "__module__", "").startswith("transformers.") for hook in module._forward_hooks.values()
    )
    return own_hooks and _is_known(type(module)) and _is_known(type(module).forward)


def _masks_its_windows(model: Any) -> bool:
    """A config may name a window that only the cache knows of."""
    known = vars(sys.modules[type(model.get_decoder()).__module__])
    return "create_sliding_window_causal_mask" in known or "create_chunked_causal_mask" in known


def suits_graphs(model: Any, cache: Any) -> bool:
    """With `_can_compile_fullgraph`, transformers says that the model takes a cache with room to spare."""
    if model.training or model.config.is_encoder_decoder or not model._can_compile_fullgraph:
        return False
    if modules._global_forward_hooks or modules._global_forward_pre_hooks or torch._C._len_torch_dispatch_stack():
        return False
    if torch.is_autocast_enabled("cuda") or model.config.get_text_config()._attn_implementation not in (
        "sdpa",
        "eager",
    ):
        return False
    if any(cache.is_sliding) and not _masks_its_windows(model):
        return False
    devices = {parameter.device for parameter in model.parameters()}
    return len(devices) == 1 and all(map(_runs_known_code, model.modules()))


def frozen(value: Any) -> Any:
    """What a graph may have built in: of a tensor its place, and not its numbers. It keeps no memory alive."""
    if type(value) in _VALUES:
        return value
    if isinstance(value, dict):
        return tuple((key, frozen(one)) for key, one in value.items()) if value else ()
    if isinstance(value, (list, tuple, set)):
        return tuple(map(frozen, value))
    if isinstance(value, Tensor):
        return value.data_ptr(), value.dtype, value.shape, value.stride()
    return id(getattr(value, "__func__", value))


def fingerprint(model: Any) -> Any:
    """It changes with any module, setting or address, and so when an adapter is added, switched or merged."""
    configs = {
        id(one): one for module in model.modules() if isinstance(one := vars(module).get("config"), PreTrainedConfig)
    }
    return (
        [(type(module).forward, frozen(vars(module))) for module in model.modules()],
        [frozen(vars(config)) for config in configs.values()],
        torch.is_inference_mode_enabled(),
    )


def contents(model: Any) -> Any:
    """Keeps what a graph reads alive, even if a callback or another thread takes it from the model meanwhile."""
    kinds = ("_parameters", "_buffers")
    tensors = [
        one.data
        for module in model.modules()
        for kind in kinds
        for one in vars(module)[kind].values()
        if one is not None
    ]
    return tensors, [dict(vars(module)) for module in model.modules()]
