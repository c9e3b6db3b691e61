"""A graph repeats kernels and runs no Python. So it may stand only for known code, while nothing has changed."""

from __future__ import annotations

import functools
import inspect
import sys
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import module as modules
from transformers import PreTrainedConfig
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

_KNOWN_PACKAGES = {"torch", "transformers", "kernels", "huggingface_hub", "peft", "nybble", *sys.stdlib_module_names}
_VALUES = frozenset((bool, int, float, str, type(None), torch.dtype, torch.device))
_TABLES = frozenset((dict, OrderedDict, set))


def _is_known(code: Any) -> bool:
    """By where it was written, since a wrapper copies the `__module__` of what it wraps."""
    name = code.__globals__["__name__"] if inspect.isfunction(code) else getattr(code, "__module__", None) or "builtins"
    return not isinstance(code, functools.partial) and name.partition(".")[0] in _KNOWN_PACKAGES


def has_own_code(arguments: Iterable[Any]) -> bool:
    """Whether `generate` is given a callback of the user's, such as a logits processor or a streamer."""
    for one in arguments:
        if isinstance(one, (list, tuple)) and has_own_code(one):
            return True
        if (callable(one) or hasattr(one, "put")) and not _is_known(getattr(one, "__func__", one)):
            return True
    return False


def _code_of(parts: Iterable[torch.nn.Module]) -> list[Any]:
    """The classes of these modules, their `forward`s, and the functions that those name. Any may have been patched."""
    code = [ALL_ATTENTION_FUNCTIONS["sdpa"], torch.nn.functional.scaled_dot_product_attention]
    for kind in dict.fromkeys(base for own in dict.fromkeys(map(type, parts)) for base in own.__mro__):
        code.append(kind)
        if (forward := vars(kind).get("forward")) is not None:
            code.append(forward)
            if inspect.isfunction(inner := inspect.unwrap(forward)):
                code += filter(callable, map(inner.__globals__.get, inner.__code__.co_names))
    return code


def _is_unwatched(module: torch.nn.Module) -> bool:
    if "forward" in vars(module) or module._compiled_call_impl is not None or module._forward_pre_hooks:
        return False
    # transformers leaves hooks of its own behind, which act only in a call that asks for hidden states or gradients.
    return all(getattr(hook, "__module__", "").startswith("transformers.") for hook in module._forward_hooks.values())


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
    attention = model.config.get_text_config()._attn_implementation
    if torch.is_autocast_enabled("cuda") or attention not in ("sdpa", "eager"):
        return False
    if any(cache.is_sliding) and not _masks_its_windows(model):
        return False
    devices = {parameter.device for parameter in model.parameters()}
    parts = list(model.modules())
    return len(devices) == 1 and all(map(_is_unwatched, parts)) and all(map(_is_known, _code_of(parts)))


def frozen(value: Any) -> Any:
    """What a graph may have built in: of a tensor its place, and not its numbers. It keeps no memory alive."""
    if type(value) in _VALUES:
        return value
    if isinstance(value, dict):  # most of a module is empty tables of hooks, and a call for each would double the time
        return [(key, frozen(one)) for key, one in value.items() if type(one) not in _TABLES or one]
    if isinstance(value, (list, tuple, set)):
        return tuple(map(frozen, value))
    if isinstance(value, Tensor):
        return value.data_ptr(), value.dtype, value.shape, value.stride()
    return id(getattr(value, "__func__", value))


def fingerprint(model: Any) -> Any:
    """It changes with any module, setting or address, and so when an adapter is added, switched or merged."""
    parts = list(model.modules())
    configs = {id(one): one for part in parts if isinstance(one := vars(part).get("config"), PreTrainedConfig)}
    return (
        _code_of(parts),
        [(type(part), frozen(vars(part))) for part in parts],
        [frozen(vars(config)) for config in configs.values()],
        torch.is_inference_mode_enabled(),
    )


def contents(model: Any) -> Any:
    """Keeps what a graph reads alive, even if a callback or another thread takes it from the model meanwhile."""
    tensors = [one.data for one in (*model.parameters(), *model.buffers())]
    return tensors, [dict(vars(module)) for module in model.modules()]
