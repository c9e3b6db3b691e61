"""The model as it is captured: a copy of its modules that shares every tensor. The user's own is left as it is.

Between two products, any ordinary kernel keeps the second from starting early. So norms become the library's, and a
residual is added by the product before it.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import PreTrainedConfig

from nybble._norm import rms_norm
from nybble._products import matmul
from nybble._transformers.generation import attention
from nybble._transformers.generation.rope import Ropes
from nybble._transformers.probing import recognize_norm, shallow_copy
from nybble.torch import Linear
from nybble.torch._blobs import attach

_BEFORE_RESIDUALS = ("o_proj", "down_proj")


class _Pending(Tensor):
    """A product that waits to see whether something is added to it. Any other use makes it an ordinary tensor."""

    multiply: Callable[..., Tensor]
    form: tuple[Any, ...]

    @functools.cached_property
    def value(self) -> Tensor:
        return self.multiply()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if function is Tensor.add and len(arguments) == 2 and not options:
            other, pending = arguments if isinstance(arguments[1], cls) else arguments[::-1]
            if type(other) is Tensor and (other.shape, other.dtype) == pending.form and "value" not in vars(pending):
                return pending.multiply(c=other, beta=1)
        arguments, options = tree_map_only(cls, lambda one: one.value, (arguments, options or {}))
        return function(*arguments, **options)


def _defer(layer: Linear, x: Tensor) -> Tensor:
    options: dict[str, Any] = {"batch_invariant": layer.batch_invariant, "activations": layer.activations}
    pending = x.new_empty(0).as_subclass(_Pending)
    pending.form = (*x.shape[:-1], layer.out_features), x.dtype
    w = attach(layer.weight, layer._descriptor)
    pending.multiply = functools.partial(matmul, _ordinary(x), w, bias=layer.bias, **options)
    return pending


def _ordinary(x: Tensor) -> Tensor:
    return x.value if isinstance(x, _Pending) else x


def _normalize(norm: Any, epsilon: float, weight_offset: float, x: Tensor) -> Tensor:
    if not x.is_cuda or x.dtype != norm.weight.dtype:
        y: Tensor = norm(x)
        return y
    return rms_norm(_ordinary(x), norm.weight, epsilon, weight_offset=weight_offset)


def make_twin(model: Any) -> Any:
    configs: dict[int, Any] = {}
    ropes = Ropes()

    def twin_of(name: str, module: Any) -> Any:
        twin = shallow_copy(module)
        if type(module) is Linear and name in _BEFORE_RESIDUALS and module.gate is None:
            twin.forward = functools.partial(_defer, module)
        elif norm := recognize_norm(module):
            twin.forward = functools.partial(_normalize, module, *norm)
        twin.__class__ = ropes.class_for(type(module))
        config = vars(module).get("config")
        if (
            isinstance(config, PreTrainedConfig)
            and config._attn_implementation == "sdpa"
            and model._supports_attention_backend
        ):
            if id(config) not in configs:
                configs[id(config)] = copy.copy(config)
                configs[id(config)]._attn_implementation_internal = attention.NAME
            twin.config = configs[id(config)]
        twin._modules.update({key: twin_of(key, child) for key, child in module._modules.items() if child is not None})
        return twin

    return twin_of("", model)
