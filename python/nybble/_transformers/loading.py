"""Supplies the parameters that transformers cannot load, from within its own loop, and then swaps the modules."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import WeightConverter, WeightRenaming, WeightTransform

from nybble._matrix import QuantizedMatrix, quantize
from nybble._transformers import checks
from nybble._transformers.config import NybbleConfig
from nybble._transformers.experts import Llama4Experts, fused_gate_of, replace_experts, stacks_of
from nybble._transformers.files import Files, Stored
from nybble._transformers.fusing import fuse_layers
from nybble._transformers.head import quantize_head
from nybble._transformers.joining import join_layers
from nybble._transformers.plan import Plan
from nybble._transformers.routes import Route
from nybble._transformers.rows import dequantize_rows, parts_of, take_rows
from nybble.torch import Experts, Linear
from nybble.torch._module import PackedModule

_TICKET = "nybble#"


class _Claim(WeightRenaming):  # type: ignore[misc]
    """The first renaming. It gives each tensor of a claimed route a ticket, which no other renaming knows."""

    def __init__(self, files: Files, tickets: dict[str, int]) -> None:
        super().__init__(_TICKET, _TICKET)
        self._files = files
        self._tickets = tickets

    def rename_source_key(self, name: str) -> tuple[str, str | None]:
        ticket = self._tickets.get(self._files.key_of(name))
        return (name, None) if ticket is None else (f"{_TICKET}{ticket}", _TICKET)


class _Supply(WeightConverter):  # type: ignore[misc]
    """The first converter. It takes the tickets, and leaves their tensors unread."""

    operations = ()
    force_cpu = False

    def __init__(self, routes: list[Route], supply: Callable[[Route], dict[str, Tensor]]) -> None:
        WeightTransform.__init__(self, _TICKET, _TICKET)
        self._routes = routes
        self._supply = supply
        self._by_target: dict[str, Route] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> _Supply:
        return self  # transformers copies a converter for every tensor

    def rename_source_key(self, name: str) -> tuple[str, str | None]:
        if (ticket := re.search(rf"{_TICKET}(\d+)", name)) is None:
            return name, None
        self._current = self._routes[int(ticket[1])]
        return self._current.targets[0], _TICKET

    def add_tensor(self, target: str, *_: Any) -> None:
        self._by_target[target] = self._current

    def convert(self, target: str, loading_info: Any, **_: Any) -> dict[str, Tensor]:
        route = self._by_target[target]
        loading_info.missing_keys -= {*route.targets}
        return self._supply(route)


class Loading:
    def __init__(
        self,
        model: Any,
        files: Files,
        conversions: Sequence[Any],
        config: NybbleConfig,
        device_of: Callable[[str], torch.device],
    ) -> None:
        self._model = model
        self._files = files
        self._config = config
        self._device_of = device_of
        self._packed: dict[str, PackedModule] = {}
        plan = self.plan = Plan(model, files, conversions, config)

        claimed = [route for route in plan.routes.all if not route.is_known or plan.packed.intersection(route.targets)]
        tickets = {source.key: ticket for ticket, route in enumerate(claimed) for source in route.sources}
        if claimed:
            tickets |= dict.fromkeys(plan.idle, 0)  # or transformers would report them
        self.conversions = [_Claim(files, tickets), _Supply(claimed, self._supply), *conversions]

    def _supply(self, route: Route) -> dict[str, Tensor]:
        """Packs some of the route's parameters, and gives the others to transformers."""
        try:
            values = self._read_rows(route) if route in self.plan.by_rows else self._read_values(route)
            for name in self.plan.packed.intersection(values):
                self._pack(name, values.pop(name))
        except (ValueError, NotImplementedError) as error:
            raise type(error)(f"cannot load {route.targets[0].removesuffix('.weight')}: {error}") from None
        return {name: one.to(self._device_of(name), self.plan.dtype(name)).contiguous() for name, one in values.items()}

    def _read_rows(self, route: Route) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for name, recipes in zip(route.targets, self.plan.by_rows[route], strict=True):
            shape = self.plan.shape(name)
            if name in self.plan.packed:
                values[name] = [take_rows(one, parts_of(one, route, self._matrix, shape[-1])) for one in recipes]
            else:
                dtype = self.plan.dtype(name)
                parts = [dequantize_rows(one, parts_of(one, route, self._matrix, shape[-1]), dtype) for one in recipes]
                weights = (parts[0] if len(parts) == 1 else torch.stack(parts)).view(shape)
                values[name] = weights.mT if self.plan.is_transposed(name) else weights
        return values

    def _read_values(self, route: Route) -> dict[str, Any]:
        values: dict[str, Any] = self.plan.routes.arrange(route, [source.read() for source in route.sources])
        for name, weights in values.items():
            checks.require_shape(route.sources[0].name, weights.shape, self.plan.routes.wanted[name].shape)
            if name in self.plan.packed:
                is_transposed = self.plan.is_transposed(name)
                source = route.sources[0] if route.converter is None and not is_transposed else None
                weights = weights.mT if is_transposed else weights
                values[name] = [self._quantize(one, source) for one in (weights if weights.ndim == 3 else [weights])]
        return values

    def _matrix(self, source: Stored, expert: int) -> QuantizedMatrix:
        return self._quantize(source.read(), source) if source.layer is None else self._files.matrix(source, expert)

    def _quantize(self, weights: Tensor, source: Stored | None) -> QuantizedMatrix:
        """The checkpoint can tell which inputs matter only if the weights are as it stores them, in `source`."""
        scale_type = torch.bfloat16 if weights.dtype == torch.bfloat16 else torch.float16
        importance = None if source is None else self._files.importance(source)
        defaults: dict[str, Any] = {"scale_type": scale_type, "importance": importance}
        return quantize(weights, **defaults | self.plan.options)

    def _pack(self, name: str, matrices: list[QuantizedMatrix]) -> None:
        owner, leaf, device = self.plan.owner(name), name.rpartition(".")[2], self._device_of(name)
        if stacks := stacks_of(owner):
            gate = fused_gate_of(owner) if leaf == stacks[0] else None
            try:
                self._packed[name] = PackedModule(matrices, None, gate, device, is_stack=True)
            except ValueError as error:
                raise ValueError(f"{error}. To dequantize them instead, name their module in ignore") from None
        else:
            self._packed[name] = Linear(matrices[0], device=device)
        self._packed[name].replaces_transposed = self.plan.is_transposed(name)
        # The model keeps its own module until transformers has initialized, tied and dispatched it.
        stub: Any = torch.nn.Parameter(torch.empty(0, *getattr(owner, leaf).shape[1:], device=device), False)
        stub._is_hf_initialized = True
        setattr(owner, leaf, stub)

    def finish(self) -> None:
        model = self._model
        del self.conversions[:2]  # transformers goes on to load an adapter with this list
        # With a quantizer at work, transformers 5.17 checks no shape.
        for name, loaded in model.state_dict().items():
            if name in self.plan.routes.by_target and name not in self.plan.packed:
                checks.require_shape(name, loaded.shape, self.plan.routes.wanted[name].shape)
        is_dispatched = hasattr(model, "hf_device_map")
        for name, weights in self.plan.modules.items():
            model.set_submodule(name, self._replacement(name, weights, is_dispatched))
        _replace_llama4_blocks(model)
        if self._config.head_bits:
            quantize_head(model, self._config.head_bits, self._config.ignore, is_dispatched)
        if self._config.fuse:
            fuse_layers(model)
        elif (
            self._config.fuse is None
            and model.device.type == "cuda"
            and not (is_dispatched or model.config.is_encoder_decoder)
        ):
            join_layers(model)
        for module in model.modules():
            if self._config.activations and isinstance(module, (Linear, Experts)):
                module.activations = self._config.activations
        if is_dispatched:
            _run_where_packed(model)

    def _replacement(self, name: str, weights: list[str], is_dispatched: bool) -> torch.nn.Module:
        original = self._model.get_submodule(name)
        if is_dispatched:
            from accelerate.hooks import remove_hook_from_module

            remove_hook_from_module(original, recurse=True)  # which brings back a bias that was offloaded
        packed = {weight.rpartition(".")[2]: self._packed.pop(weight) for weight in weights}
        for leaf, module in packed.items():
            # transformers may leave a tensor in the mapped file, where it need not be aligned.
            if (bias := getattr(original, "bias" if leaf == "weight" else f"{leaf}_bias", None)) is not None:
                module.bias = torch.nn.Parameter(bias.detach().clone(), requires_grad=False)
        replacement = packed["weight"] if "weight" in packed else replace_experts(original, packed)
        # The model's code may still ask for what it stored on the module.
        for attribute in (one for one in vars(original).keys() - dir(replacement) if one[0] != "_"):
            setattr(replacement, attribute, getattr(original, attribute))
        return replacement.train(original.training)


def _replace_llama4_blocks(model: torch.nn.Module) -> None:
    for name, module in list(model.named_modules()):
        if isinstance(module._modules.get("experts"), Llama4Experts):
            from nybble._transformers.llama4 import Llama4Moe  # which no other model should wait for

            model.set_submodule(name, Llama4Moe(module))


def _run_where_packed(model: torch.nn.Module) -> None:
    """accelerate would copy the CPU's weights to a GPU for each use. Ours stay, and x goes to them."""
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    for module in model.modules():
        if isinstance(module, (Linear, Experts)):
            blob = (module if isinstance(module, Linear) else module.down_proj).weight
            add_hook_to_module(module, AlignDevicesHook(blob.device, io_same_device=True))
