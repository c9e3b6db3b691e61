"""Finds the parameters that each tensor of a checkpoint becomes, by transformers' own renamings and converters."""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from nybble._transformers import mlx
from nybble._transformers.expert_layouts import ExpertLayouts, require_every_expert
from nybble._transformers.files import Files, Stored


@dataclass(eq=False)
class Route:
    """Stored tensors that become parameters together: usually one of each, but experts are joined and q/k/v is cut."""

    targets: list[str]
    converter: Any  # transformers' or ours; None if the one tensor is taken as it is
    sources: list[Stored] = field(default_factory=list)
    patterns: list[Any] = field(default_factory=list)  # what each source is to the converter
    is_known: bool = True  # to transformers, which could then load it by itself


class Routes:
    def __init__(self, model: Any, files: Files, conversions: Sequence[Any]) -> None:
        self._model = model
        self._files = files
        self._renamings = [one for one in conversions if isinstance(one, WeightRenaming)]
        self._converters = [one for one in conversions if isinstance(one, WeightConverter)]
        self._by_pattern = {pattern: one for one in self._converters for pattern in one.source_patterns}
        self._layouts = ExpertLayouts(model)
        self.wanted: dict[str, Tensor] = model.state_dict(keep_vars=True)
        self.by_target: dict[str, Route] = {}
        self.unplaced: dict[str, str] = {}  # each key, and what transformers would call it

        for key in sorted(files.tensors, key=dot_natural_key):
            self._place(files.tensors[key])
        self.all = [self.by_target[name] for name in self.wanted if name in self.by_target]
        for route in self.all:
            require_every_expert([source.key for source in route.sources])
            if len(getattr(route.converter, "target_patterns", ())) > 1:
                empty = [torch.empty(source.shape, device="meta") for source in route.sources]
                route.targets = list(self.arrange(route, empty))
                self.by_target |= dict.fromkeys(route.targets, route)

    def _rename(self, key: str, converters: list[Any]) -> tuple[str, Any]:
        rename = functools.partial(rename_source_key, base_model_prefix=self._model.base_model_prefix)
        name, pattern = rename(key, self._renamings, converters, meta_state_dict=self.wanted)
        return (key, None) if name not in self.wanted and key in self.wanted else (name, pattern)

    def _place(self, stored: Stored) -> None:
        # A stack of experts is a parameter by itself, and not the `weight` of a module.
        keys = list(dict.fromkeys([stored.key, stored.name]))
        if self._files.writer == "MLX":
            keys += mlx.original_keys(stored.key)
        for key in keys:
            name, pattern = self._rename(key, self._converters)
            if name in self.wanted:
                return self._add(stored, name, self._by_pattern.get(pattern), pattern, key == stored.key)
        names = [self._rename(key, [])[0] for key in keys]
        for name in names:
            if (found := self._layouts.find(name, stored.shape)) is not None and found[0] in self.wanted:
                return self._add(stored, *found, is_known=False)
        if not self._make_place_for_bias(stored):
            self.unplaced[stored.key] = names[0]

    def _make_place_for_bias(self, stored: Stored) -> bool:
        """Some quantizers shift a layer's inputs, and make up for that with a bias that the model lacks."""
        if stored.is_plain or stored.layer is not None or not stored.read().any():
            return False
        weight = self._rename(stored.key.removesuffix("bias") + "weight", [])[0]
        owner = weight.rpartition(".")[0]
        if weight not in self.wanted or type(module := self._model.get_submodule(owner)) is not torch.nn.Linear:
            return False
        module.bias = self.wanted[f"{owner}.bias"] = torch.nn.Parameter(module.weight.new_empty(module.out_features))
        self._model.config.nybble_added_biases = True
        self._add(stored, f"{owner}.bias", None, None, is_known=False)
        return True

    def _add(self, stored: Stored, target: str, converter: Any, pattern: Any, is_known: bool) -> None:
        self._files.require_readable(stored)
        if self._files.writer == "MLX":
            stored = mlx.restore(stored, self._model.get_submodule(target.rpartition(".")[0]), self._model, self._files)
        route = self.by_target.setdefault(target, Route([target], converter))
        if route.sources and (converter is None or converter != route.converter):
            if stored.is_plain and route.sources[0].is_plain:
                return  # such as a tied embedding under each of its names
            raise ValueError(f"the checkpoint has both {route.sources[0].name!r} and {stored.name!r} for {target!r}")
        route.sources.append(stored)
        route.patterns.append(pattern)
        route.is_known &= is_known and stored.is_plain

    def arrange(self, route: Route, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        """Gives the route's parameters, for tensors that stand for its sources."""
        target = route.targets[0]
        if route.converter is None:
            return {target: tensors[0]}
        try:
            if not isinstance(route.converter, WeightConverter):
                return {target: route.converter(route.patterns, tensors)}
            converter = copy.deepcopy(route.converter)
            for source, pattern, tensor in zip(route.sources, route.patterns, tensors, strict=True):
                converter.add_tensor(target, source.key, pattern, tensor)
            arranged = converter.convert(target, model=self._model, config=self._model.config)
        except (RuntimeError, KeyError, IndexError) as error:
            raise ValueError(f"{route.sources[0].name!r} and its like do not fit {target!r}: {error}") from error
        return {name: one[0] if isinstance(one, list) else one for name, one in arranged.items()}
