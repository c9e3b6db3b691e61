"""Decides, before any weight is read, which parameters are packed and where their values come from."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from transformers.core_model_loading import build_glob_alternation

from nybble._transformers import checks, choosing
from nybble._transformers.config import NybbleConfig
from nybble._transformers.experts import is_transposed, stacks_of
from nybble._transformers.files import Files
from nybble._transformers.head import untie
from nybble._transformers.routes import Route, Routes
from nybble._transformers.rows import Recipe, Tracer


def _are_quantized(route: Route) -> list[bool]:
    return [source.layer is not None for source in route.sources]


class Plan:
    """
    Attributes:
        modules: those that are replaced, with their weights' names.
        packed: all those names.
        by_rows: the routes whose matrices' rows reach the parameters whole, with each target's recipes.
        idle: the keys of tensors that no parameter needs.
        options: for `nybble.quantize`.
    """

    def __init__(self, model: Any, files: Files, conversions: Sequence[Any], config: NybbleConfig) -> None:
        self._model = model
        self._kept_types = model._get_dtype_plan(model.config.dtype)
        routes = self.routes = Routes(model, files, conversions)
        self.idle = {key for key, name in routes.unplaced.items() if checks.is_idle(model, files.tensors[key], name)}
        unused = {key: name for key, name in routes.unplaced.items() if key not in self.idle}
        checks.require_spare(model, files, unused)
        checks.require_complete(model, files, routes)
        checks.require_adapter_applied(files)
        self._tracer = Tracer(routes)
        self.by_rows = self._routes_by_rows()
        self._require_shapes()
        self._untie_head()

        is_quantizing = not files.is_quantized if config.quantize is None else config.quantize
        self.modules = {
            name: weights
            for name, weights in choosing.replaceable_modules(model, config.ignore).items()
            if self._can_pack(name, weights, config.options if is_quantizing else None)
        }
        self.packed = {weight for weights in self.modules.values() for weight in weights}
        if self.packed and model.config.dtype == torch.float64:
            raise NotImplementedError("the dtype is float64; nybble's layers take float32, float16 and bfloat16")
        rounded = [name for name in self.packed if routes.by_target[name] not in self.by_rows]
        has_experts = any(len(weights) > 1 for weights in self.modules.values())
        self.options = choosing.complete_options(config.options, [self.shape(one)[-1] for one in rounded], has_experts)
        # So that 16-bit experts are quantized one by one, and never stacked.
        for name in (name for name in rounded if len(routes.by_target[name].sources) > 1):
            route = routes.by_target[name]
            if route.targets == [name] and (
                one := self._tracer.trace(route, [self.shape(name)], self.is_transposed(name))
            ):
                self.by_rows[route] = one

        checks.warn_of([files.tensors[key].name for key in unused], "tensors that the model has no place for")
        self._warn_of_layers(config, is_quantizing)

    def owner(self, name: str) -> Any:
        return self._model.get_submodule(name.rpartition(".")[0])

    def is_transposed(self, name: str) -> bool:
        owner = self.owner(name)
        return name.rpartition(".")[2] in ("weight", *stacks_of(owner)) and is_transposed(owner)

    def shape(self, name: str) -> tuple[int, ...]:
        """With the inputs last."""
        wanted = self.routes.wanted[name]
        return tuple((wanted.mT if self.is_transposed(name) else wanted).shape)

    def dtype(self, name: str) -> torch.dtype:
        kept = (one for pattern, one in self._kept_types.items() if build_glob_alternation([pattern])[0].search(name))
        return next(kept, self.routes.wanted[name].dtype)

    def bytes_per_weight(self, name: str) -> float:
        """Of a packed parameter."""
        sources = self.routes.by_target[name].sources
        if layers := [source.layer for source in sources if source.layer is not None]:
            return sum(layer.bytes for layer in layers) / sum(math.prod(layer.shape) for layer in layers)
        group_size: int = self.options["group_size"] or self.shape(name)[-1]
        code_bytes: float = self.options.get("code_bits", 4) / 8
        return code_bytes + (2 + code_bytes * bool(self.options["zero_points"])) / group_size

    def _routes_by_rows(self) -> dict[Route, list[list[Recipe]]]:
        """A square stack would fit even if its groups ran along the outputs, so a block's stacks must all fit."""
        routes = [route for route in self.routes.all if all(_are_quantized(route))]
        traced = {route: self._tracer.trace(route, [*map(self.shape, route.targets)], None) for route in routes}
        misfits = {self.owner(route.targets[0]) for route in routes if traced[route] is None}
        return {route: one for route, one in traced.items() if one and self.owner(route.targets[0]) not in misfits}

    def _require_shapes(self) -> None:
        """Heads and embeddings are left to transformers, which may have been told to ignore their sizes."""
        for route in self.routes.all:
            source, target = route.sources[0], route.targets[0]
            is_theirs = route.is_known and (
                checks.is_in_head(self._model, target) or isinstance(self.owner(target), torch.nn.Embedding)
            )
            if route.converter is None and route not in self.by_rows and not is_theirs:
                checks.require_shape(source.name, source.shape, self.routes.wanted[target].shape)

    def _untie_head(self) -> None:
        """A head with quantized weights of its own keeps them."""
        tied, by_target = self._model.all_tied_weights_keys, self.routes.by_target
        if len(tied) == 1 and by_target.get(*tied) in self.by_rows and by_target.get(*tied.values()):
            untie(self._model)

    def _can_pack(self, module: str, weights: list[str], quantizing: dict[str, Any] | None) -> bool:
        if not all(name in self.routes.by_target for name in weights):
            return False
        if any(self.dtype(name) != self.routes.wanted[name].dtype for name in weights):
            return False
        others = [name for name in weights if self.routes.by_target[name] not in self.by_rows]
        if not others:
            return True
        # What has been rounded once is not rounded again.
        if quantizing is None or any(any(_are_quantized(self.routes.by_target[name])) for name in others):
            return False
        return choosing.is_worth_quantizing(self._model, module, [self.shape(name)[-1] for name in others], quantizing)

    def _warn_of_layers(self, config: NybbleConfig, is_quantizing: bool) -> None:
        dequantized = [route for route in self.routes.all if not self.packed.issuperset(route.targets)]
        dequantized = [one for one in dequantized if not isinstance(self.owner(one.targets[0]), torch.nn.Embedding)]
        names = [source.name for route in dequantized for source in route.sources if source.layer is not None]
        checks.warn_of(names, "layers that were dequantized")
        names = [name.removesuffix(".weight") for name in self.routes.wanted]
        for text in config.ignore:
            if not any(text in name for name in names):
                checks.warn(f"ignore has {text!r}, which is in no module's name")
        if is_quantizing and not self.modules:
            checks.warn(f"no layer of {type(self._model).__name__} could be quantized")
