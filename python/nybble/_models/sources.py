"""Finds, for each parameter of a transformers model, what holds it in a checkpoint."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from nybble._checkpoint import Checkpoint, Entry

_ONE_EXPERT = re.compile(r"(.*)\.(\d+)\.(gate_proj|up_proj|down_proj|w1|w2|w3)\.weight")
_EXPERT_PARTS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}

# What a model works out for itself, statistics for quantizing its activations or its cache, and rotations that cancel.
_NOT_NEEDED = (
    r"(inv_freq|(cos|sin)_cached|position_ids|masked_bias|causal_mask)$",
    r"(attn|attention)\.bias$",
    r"\.([qkv]|kv|prob|prob_output|input|output)_(global_)?(scale|zero_point)$",
    r"_quantizer\._amax$",
    r"_(q_attn|k_cache)\.weight$",
)


class Sources:
    def __init__(self, checkpoint: Checkpoint, model: Any) -> None:
        self._checkpoint = checkpoint
        self.by_parameter: dict[str, Entry] = {}
        # Where each expert is three layers: by the module of all experts, the part and the expert.
        self.by_expert: dict[str, dict[str, dict[int, Entry]]] = defaultdict(lambda: defaultdict(dict))
        self.unused: dict[str, str] = {}  # each entry's name, and what transformers would call it

        transforms = get_model_conversion_mapping(model)
        renamings = [one for one in transforms if isinstance(one, WeightRenaming)]
        converters = [one for one in transforms if isinstance(one, WeightConverter)]
        state = self.wanted = model.state_dict(keep_vars=True)

        def rename(key: str) -> tuple[str, bool]:
            name, converter = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
            return (key, False) if name not in state and key in state else (name, converter is not None)

        not_needed = [*_NOT_NEEDED, *(model._keys_to_ignore_on_load_unexpected or ())]
        for entry in checkpoint.entries():
            # A layer's name is only the stem of its tensors', and so may that of an unsupported one be.
            for key in [entry.name] if entry.kind == "dense" else [f"{entry.name}.weight", entry.name]:
                name, is_converted = rename(key)
                if name in state:
                    self._add(entry, key, name, is_converted, state[name].ndim)
                    break
            else:
                name = rename(key := entry.name if entry.kind == "dense" else f"{entry.name}.weight")[0]
                if (stack := _stack_of(name)) in state:  # transformers has no rule that stacks this model's experts
                    self._add(entry, key, stack, True, state[stack].ndim)
                elif not any(
                    re.search(pattern, one) for pattern in not_needed for one in (key, name)
                ) and not self._is_zero_bias(entry):
                    self.unused[entry.name] = name

    def _is_zero_bias(self, entry: Entry) -> bool:
        is_bias = entry.kind == "dense" and entry.name.endswith(".bias")
        return is_bias and not self._checkpoint.read_tensor(entry.name).any()

    def _add(self, entry: Entry, key: str, name: str, is_converted: bool, dimensions: int) -> None:
        if entry.kind == "unsupported":
            self._checkpoint.layer(entry.name)  # which raises the exception that suits its problem
        if dimensions == 3 and is_converted and (expert := _ONE_EXPERT.fullmatch(key)):
            part = _EXPERT_PARTS.get(expert[3], expert[3])
            self.by_expert[name.rpartition(".")[0]][part][int(expert[2])] = entry
        elif is_converted and not (dimensions == 3 and name.endswith(("gate_up_proj", "down_proj"))):
            raise NotImplementedError(f"transformers rearranges {entry.name!r} as it loads it, which nybble cannot do")
        else:
            self.by_parameter[name] = entry


def _stack_of(name: str) -> str:
    """The parameter that would hold this layer of one expert; empty if it is none."""
    if (expert := _ONE_EXPERT.fullmatch(name)) is None:
        return ""
    return f"{expert[1]}.{'down_proj' if _EXPERT_PARTS.get(expert[3], expert[3]) == 'down_proj' else 'gate_up_proj'}"
