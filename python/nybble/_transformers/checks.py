"""Holds a checkpoint against its model before any weight is read. transformers would only log most of this."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Sequence
from typing import Any

from transformers import PreTrainedModel
from transformers.utils import ADAPTER_CONFIG_NAME, is_peft_available

from nybble._transformers.files import Files, Stored
from nybble._transformers.routes import Routes

# What a model works out for itself, statistics for quantizing its activations or its cache, and rotations that cancel.
_IDLE = (
    r"(inv_freq|(cos|sin)_cached|position_ids|masked_bias|causal_mask)$",
    r"(attn|attention)\.bias$",
    r"\.([qkv]|kv|prob|prob_output|input|output)_(global_)?(scale|zero_point)$",
    r"_quantizer\._amax$",
    r"_(q_attn|k_cache)\.weight$",
)
# Only training uses these, and published models leave them out.
_FOR_TRAINING = r"(masked_spec_embed|num_batches_tracked)$"


def warn(text: str) -> None:
    warnings.warn(text, stacklevel=2)


def warn_of(names: Sequence[str], what: str) -> None:
    if names:
        warn(f"the checkpoint has {len(names)} {what}, such as {names[0]!r}")


def is_idle(model: Any, stored: Stored, name: str) -> bool:
    """Of a tensor with no place in the model. Some writers give every layer a bias of zeros."""
    patterns = (*_IDLE, *(model._keys_to_ignore_on_load_unexpected or ()))
    if any(re.search(pattern, one) for pattern in patterns for one in (stored.key, name)):
        return True
    return stored.key.endswith(".bias") and not stored.read().any()


def require_spare(model: Any, files: Files, unused: dict[str, str]) -> None:
    """A quantizer may add a tensor that its own code applies, as AWQ does to a GELU.

    A spare part, such as a second head or a vision tower, lies outside the modules that run.
    """
    modules = dict(model.named_modules(remove_duplicate=False))
    for key, name in unused.items() if files.is_quantized else ():
        for path in (name, f"{model.base_model_prefix}.{name}"):
            layer, owner = re.match(r".*?\.\d+(?=\.)", path), modules.get(path.rpartition(".")[0])
            if (layer is not None and layer[0] in modules) or (owner is not None and not owner._modules):
                files.require_readable(files.tensors[key])
                raise NotImplementedError(
                    f"the checkpoint has a tensor {files.tensors[key].name!r} that {type(model).__name__} has no place "
                    "for; it lies in a module that runs, whose results it may change"
                )


def is_in_head(model: Any, name: str) -> bool:
    bodies = [child for child, module in model.named_children() if isinstance(module, PreTrainedModel)]
    if model.base_model is not model:
        bodies = [model.base_model_prefix]
    return "pooler" in name or (bool(bodies) and name.partition(".")[0] not in bodies)


def _task_of(architecture: str) -> str:
    return (architecture.partition("For")[2] or architecture).lower()


def require_complete(model: Any, files: Files, routes: Routes) -> None:
    """Only a head that is new to the checkpoint, as for fine-tuning, may start at random."""
    tied = model.all_tied_weights_keys
    present = {id(routes.wanted.get(tied.get(name, name))) for name in routes.by_target}
    optional = (_FOR_TRAINING, *(model._keys_to_ignore_on_load_missing or ()))
    missing = [
        name
        for name in routes.wanted
        if id(routes.wanted[tied.get(name, name)]) not in present and not any(re.search(one, name) for one in optional)
    ]
    kind = type(model).__name__
    is_other_task = _task_of(kind) not in map(_task_of, model.config.architectures or [kind])
    needed = [name for name in missing if not (is_other_task and is_in_head(model, name))]
    if needed:
        hint = "; for its text model, give auto_class" if hasattr(model.config, "vision_config") else ""
        raise ValueError(f"{files.folder} lacks {len(needed)} of the weights of {kind}, such as {needed[0]!r}{hint}")
    if missing:
        warn(f"{len(missing)} weights of {kind}, such as {missing[0]!r}, are new and random; train them before use")


def require_shape(name: str, found: Sequence[int], wanted: Sequence[int]) -> None:
    if tuple(found) != tuple(wanted):
        raise ValueError(f"{name!r} has the shape {tuple(found)}, but the config makes it {tuple(wanted)}")


def require_adapter_applied(files: Files) -> None:
    if os.path.exists(os.path.join(files.folder, ADAPTER_CONFIG_NAME)) and not is_peft_available():
        raise ImportError(f"{files.folder} holds an adapter, which needs the package peft")
