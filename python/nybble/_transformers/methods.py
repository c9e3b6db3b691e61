"""Methods of transformers' models that go wrong with packed weights, and for which a quantizer has no hook.

They are wrapped on the class, and do as before for a model without such weights. An attribute of the model would have
to refer to it, and that cycle would keep its memory after `del model`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from transformers import PreTrainedModel

from nybble._transformers.saving import save_pretrained
from nybble.torch._module import PackedModule


def _packed_modules(model: Any) -> list[PackedModule]:
    return [module for module in model.modules() if isinstance(module, PackedModule)]


def num_parameters(theirs: Any, model: Any, only_trainable: bool = False, exclude_embeddings: bool = False) -> Any:
    frozen = 0 if only_trainable else sum(math.prod(module._shape) for module in _packed_modules(model))
    return theirs(model, only_trainable, exclude_embeddings) + frozen


def get_memory_footprint(theirs: Any, model: Any, return_buffers: bool = True) -> Any:
    return theirs(model, return_buffers) + sum(module.weight.nbytes for module in _packed_modules(model))


def load_adapter(theirs: Any, model: Any, *arguments: Any, **options: Any) -> Any:
    before = set(getattr(model, "peft_config", ()))
    report = theirs(model, *arguments, **options)
    if report is not None and report.unexpected_keys:
        if added := [name for name in model.peft_config if name not in before]:
            model.delete_adapter(added)
        raise NotImplementedError(
            f"the model has no place for the adapter's {min(report.unexpected_keys)!r}; if that is for packed experts, "
            'load the model with ignore=["experts"]'
        )
    return report


def _wrap(theirs: Any, ours: Callable[..., Any]) -> Any:
    @functools.wraps(theirs)
    def method(model: Any, *arguments: Any, **options: Any) -> Any:
        if any(isinstance(module, PackedModule) for module in model.modules()):
            return ours(theirs, model, *arguments, **options)
        return theirs(model, *arguments, **options)

    return method


def extend_models() -> None:
    for ours in (save_pretrained, load_adapter, num_parameters, get_memory_footprint):
        setattr(PreTrainedModel, ours.__name__, _wrap(getattr(PreTrainedModel, ours.__name__), ours))
