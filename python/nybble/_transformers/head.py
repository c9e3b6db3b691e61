"""The output layer, which is a fifth of the bytes that a 4-bit model reads for a token."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from nybble._transformers import checks, choosing
from nybble._transformers.weight_reads import layers_with_read_weights
from nybble.torch import Linear


def untie(model: Any) -> None:
    """The config has one switch for all ties."""
    model.all_tied_weights_keys.clear()
    for config in (model.config, model.config.get_text_config()):
        config.tie_word_embeddings = False


def quantize_head(model: Any, bits: int, ignored: Sequence[str], is_dispatched: bool) -> None:
    """After loading, since a tied head has no tensor of its own in the checkpoint."""
    head = model.get_output_embeddings()
    if isinstance(head, Linear):
        return
    name = next((name for name, module in model.named_modules() if module is head), "")
    if any(text in name for text in ignored):
        return
    other_ties = model.all_tied_weights_keys.keys() - {f"{name}.weight"}
    if type(head) is not torch.nn.Linear or name in layers_with_read_weights(model) or other_ties:
        return checks.warn(f"head_bits has no effect, since the head of {type(model).__name__} is no plain product")
    if is_dispatched:
        from accelerate.hooks import remove_hook_from_module

        remove_hook_from_module(head)
    options = choosing.complete_options(
        {} if bits == 4 else {"group_size": 128}, [math.lcm(head.in_features, 32)], False
    )
    scale_type = torch.bfloat16 if head.weight.dtype == torch.bfloat16 else torch.float16
    packed = Linear.from_linear(head, code_bits=bits, scale_type=scale_type, **options)
    model.set_submodule(name, packed.train(head.training))
    untie(model)
