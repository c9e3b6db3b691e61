"""The layouts in which experts are published. transformers knows only the one that each model first came in."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nybble._transformers.experts import is_transposed, stacks_of

_ROLES = {
    **dict.fromkeys(["gate_proj", "w1"], "gate"),
    **dict.fromkeys(["up_proj", "w3", "fc1", "gate_up_proj"], "up"),
    **dict.fromkeys(["down_proj", "w2", "fc2"], "down"),
}
# Such as layers.7.mlp.experts.3.w1.weight, layers.7.mlp.experts.down_projs.3.bias or layers.7.mlp.switch_mlp.fc1.weight
_PART = re.compile(
    rf"(?P<layer>.*?\.\d+)\.(?!.*shared)(?:[a-z_]+\.)+(?:(?P<before>\d+)\.)?"
    rf"(?P<part>{'|'.join(_ROLES)})s?(?:\.(?P<after>\d+))?[._](?P<leaf>weight|bias)"
)
_ONE_EXPERT = re.compile(r"(.*\.)(\d+)(\.\w+\.\w+)")


@dataclass(frozen=True)
class _Stacking:
    """Makes one parameter of parts whose outputs come first, each an expert's own or a stack."""

    is_interleaved: bool
    is_transposed: bool

    def __call__(self, parts: Sequence[tuple[str, bool]], tensors: Sequence[Tensor]) -> Tensor:
        experts = defaultdict(list)
        for (role, is_stack), tensor in zip(parts, tensors, strict=True):
            experts[role].append(tensor if is_stack else tensor[None])
        halves = [torch.cat(experts[role]) for role in ("gate", "up", "down") if role in experts]
        whole = torch.stack(halves, 2 if self.is_interleaved else 1).flatten(1, 2)
        return whole.mT if self.is_transposed else whole


class ExpertLayouts:
    def __init__(self, model: Any) -> None:
        self._prefix = f"{model.base_model_prefix}."
        self._by_layer = defaultdict(list)
        for name, module in model.named_modules():
            if stacks_of(module) and (layer := re.match(r".*?\.\d+(?=\.)", name)):
                self._by_layer[layer[0].removeprefix(self._prefix)].append((name, module))

    def find(self, name: str, shape: tuple[int, ...]) -> tuple[str, _Stacking, tuple[str, bool]] | None:
        """The parameter that a tensor is part of, how that is made, and which part this is."""
        if (found := _PART.fullmatch(name)) is None:
            return None
        blocks = self._by_layer.get(found["layer"].removeprefix(self._prefix), ())
        is_stack, is_bias = not (found["before"] or found["after"]), found["leaf"] == "bias"
        if len(blocks) != 1 or len(shape) != 1 + is_stack + (not is_bias):
            return None
        (block, module), role = blocks[0], _ROLES[found["part"]]
        stack = stacks_of(module)[role == "down"]
        stacking = _Stacking(not getattr(module, "is_concatenated", True), is_transposed(module) and not is_bias)
        return f"{block}.{stack}{'_bias' if is_bias else ''}", stacking, (role, is_stack)


def require_every_expert(keys: Sequence[str]) -> None:
    """Experts are stacked in the order of their names, so one that is missing would move all that follow."""
    parts = [found.groups() for key in keys if (found := _ONE_EXPERT.fullmatch(key))] if len(keys) > 1 else []
    count = max((int(number) + 1 for _, number, _ in parts), default=0)
    present = set(keys)
    for before, after in dict.fromkeys((before, after) for before, _, after in parts):
        for expert in range(count) if len({number for _, number, _ in parts}) > 1 else ():
            if f"{before}{expert}{after}" not in present:
                raise ValueError(f"the checkpoint lacks {f'{before}{expert}{after}'.removesuffix('.weight')!r}")
