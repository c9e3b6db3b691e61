"""Where nybble joins PEFT, which has no hook for a new kind of layer and takes seconds to import.

torch tells when a module takes a child. So a class of PEFT's is extended as it first wraps a model or a packed layer.
"""

from __future__ import annotations

import functools
import itertools
from typing import Any

import torch

from nybble._transformers import merging
from nybble.torch import Linear
from nybble.torch._module import PackedModule


def _require_weights_to_train(config: Any, model: torch.nn.Module) -> None:
    """PEFT looks for these among the parameters, and would go on without a packed layer's."""
    saved, targeted = (getattr(config, field, None) or () for field in ("modules_to_save", "target_parameters"))
    for name, module in model.named_modules():
        if not isinstance(module, PackedModule):
            continue
        parts = [part for part in name.split(".") if part != "base_layer"]
        *_, layer = enclosing = list(itertools.accumulate(f".{part}" for part in parts))
        parameter = layer if module._is_stack else f"{layer}.weight"
        asked = [target for target in saved if any(one.endswith(f".{target}") for one in enclosing)]
        asked += [target for target in targeted if parameter.endswith(f".{target}")]
        if asked:
            raise NotImplementedError(
                f"the adapter names {min(asked)!r}, but the weights of {layer[1:]} are packed; leave them out of it, "
                f'or load the model with ignore=["{parts[-2] if module._is_stack else parts[-1]}"]'
            )


@functools.cache
def _extend_tuner(kind: Any) -> None:
    theirs = kind._prepare_model  # by then PEFT has turned the names of experts' layers into those of their stacks

    @functools.wraps(theirs)
    def prepare(tuner: Any, peft_config: Any, model: torch.nn.Module) -> Any:
        _require_weights_to_train(peft_config, model)
        return theirs(tuner, peft_config, model)

    kind._prepare_model = prepare


def _notice(parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
    kind: type = type(parent)
    if name == "base_layer" and isinstance(child, Linear) and hasattr(kind, "unmerge"):
        merging.extend_layer(kind)
    elif name == "model" and hasattr(kind, "inject_adapter") and hasattr(kind, "_prepare_model"):
        _extend_tuner(kind)


def watch_for_adapters() -> None:
    torch.nn.modules.module.register_module_module_registration_hook(_notice)
