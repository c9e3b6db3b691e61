"""Methods of transformers' models that go wrong or slowly with packed weights, and for which a quantizer has no hook.

They are wrapped on the class, and do as before for a model that is not ours. An attribute of the model would have
to refer to it, and that cycle would keep its memory after `del model`.
"""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable
from typing import Any

from transformers import GenerationMixin, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from nybble._transformers.config import NybbleConfig
from nybble._transformers.generation import steps
from nybble._transformers.saving import save_pretrained
from nybble.torch._module import PackedModule


def _packed_modules(model: Any) -> list[PackedModule]:
    return [module for module in model.modules() if isinstance(module, PackedModule)]


def num_parameters(theirs: Any, model: Any, only_trainable: bool = False, exclude_embeddings: bool = False) -> Any:
    frozen = 0 if only_trainable else sum(math.prod(module._shape) for module in _packed_modules(model))
    return theirs(model, only_trainable, exclude_embeddings) + frozen


def get_memory_footprint(theirs: Any, model: Any, return_buffers: bool = True) -> Any:
    return theirs(model, return_buffers) + sum(module._blob_bytes() for module in _packed_modules(model))


def load_adapter(theirs: Any, model: Any, *arguments: Any, **options: Any) -> Any:
    before = set(getattr(model, "peft_config", ()))
    report = theirs(model, *arguments, **options)
    if report is None or not (report.unexpected_keys or report.missing_keys):
        return report
    if added := [name for name in model.peft_config if name not in before]:
        model.delete_adapter(added)
    if not report.unexpected_keys:
        raise ValueError(f"the adapter lacks {min(report.missing_keys)!r}")
    raise NotImplementedError(
        f"the model has no place for the adapter's {min(report.unexpected_keys)!r}; if that is for packed weights, "
        'name their module in ignore, as in ignore=["experts"]'
    )


def load_state_dict(theirs: Any, model: Any, state_dict: Any, *arguments: Any, **options: Any) -> Any:
    """Trainer resumes from the files of `save_pretrained`, in which a tensor may have its original name."""
    modules = dict(model.named_modules(remove_duplicate=False))
    renamings = [one for one in get_model_conversion_mapping(model) if isinstance(one, WeightRenaming)]
    state = copy.copy(state_dict)
    for key in (key for key in state_dict if key.rpartition(".")[0] not in modules):
        if (own := rename_source_key(key, renamings, [])[0]).rpartition(".")[0] in modules:
            state[own] = state.pop(key)
    return theirs(model, state, *arguments, **options)


def resize_token_embeddings(theirs: Any, model: Any, new_num_tokens: Any = None, *rest: Any, **options: Any) -> Any:
    if isinstance(model.get_output_embeddings(), PackedModule) and (new_num_tokens or rest or options):
        raise NotImplementedError('a packed head cannot be resized; load the model with ignore=["lm_head"]')
    return theirs(model, new_num_tokens, *rest, **options)


def _wrap(theirs: Any, ours: Callable[..., Any]) -> Any:
    @functools.wraps(theirs)
    def method(model: Any, *arguments: Any, **options: Any) -> Any:
        is_ours = isinstance(getattr(getattr(model, "config", None), "quantization_config", None), NybbleConfig)
        if is_ours or any(isinstance(module, PackedModule) for module in model.modules()):
            return ours(theirs, model, *arguments, **options)
        return theirs(model, *arguments, **options)

    return method


def _extend(owner: Any, *wrappers: Callable[..., Any]) -> None:
    for ours in wrappers:
        setattr(owner, ours.__name__, _wrap(getattr(owner, ours.__name__), ours))


def extend_models() -> None:
    _extend(PreTrainedModel, save_pretrained, load_adapter, load_state_dict, resize_token_embeddings)
    _extend(PreTrainedModel, num_parameters, get_memory_footprint, steps.get_compiled_call, steps._apply)
    _extend(GenerationMixin, steps.generate, steps._valid_auto_compile_criteria)
