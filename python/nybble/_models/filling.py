"""Gives each module of an empty model its weights, or puts one of nybble's in its place."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from nybble._checkpoint import Checkpoint, Entry
from nybble._matrix import QuantizedMatrix, join, quantize
from nybble._models.probing import is_plain_product, recognize_gate
from nybble._models.quantizing import complete_options, is_head_or_router
from nybble._models.sources import Sources
from nybble.torch import Experts, Linear

_STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


class Filler:
    def __init__(
        self,
        checkpoint: Checkpoint,
        model: Any,
        device: torch.device,
        quantizing: Mapping[str, Any] | None,
        ignored: Sequence[str],
    ) -> None:
        self.checkpoint = checkpoint
        self.model = model
        self.device = device
        self.quantizing = quantizing
        self.ignored = ignored
        self.dequantized: list[str] = []
        self.sources = Sources(checkpoint, model)
        self._kept_in_f32 = set(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
        self._linears = {name for name, module in self.modules() if self._becomes_linear(name, module)}
        self._options = complete_options(quantizing or {}, self._inputs_to_quantize())

    def _inputs_to_quantize(self) -> Iterator[int]:
        for name, module in self.modules():
            if name in self._linears:
                yield module.weight.shape[0 if isinstance(module, Conv1D) else 1]
            elif _STACKS.keys() <= module._parameters.keys():
                yield from module.down_proj.shape[1:]

    def modules(self) -> list[tuple[str, Any]]:
        return [(name, module) for name, module in self.model.named_modules() if module._parameters or module._buffers]

    def fill(self, name: str, module: Any) -> None:
        prefix = f"{name}." if name else ""
        weight = self.sources.by_parameter.get(prefix + "weight")
        if _STACKS.keys() <= module._parameters.keys():
            self._fill_experts(name, module)
        elif weight is not None and name in self._linears:
            self.model.set_submodule(name, self._linear(name, module, weight))
        else:
            for leaf in (*module._parameters, *module._buffers):
                if (entry := self.sources.by_parameter.get(prefix + leaf)) is not None:
                    self._set(module, leaf, self._dense(prefix + leaf, entry, getattr(module, leaf)))
            # A quantized layer in a module that is more than a product keeps its bias to itself.
            if weight is not None and weight.has_bias:
                self._set(module, "bias", self._bias(prefix + "bias", weight, module.bias))

    def _becomes_linear(self, name: str, module: Any) -> bool:
        weight = self.sources.by_parameter.get(f"{name}.weight")
        if weight is None or not is_plain_product(module) or any(text in name for text in self.ignored):
            return False
        return weight.kind == "layer" or (self.quantizing is not None and not is_head_or_router(self.model, name))

    def _linear(self, name: str, module: Any, weight: Entry) -> Linear:
        is_transposed = isinstance(module, Conv1D)
        matrix = self._matrices(weight, is_transposed, module.weight.shape)(0)
        return Linear(matrix, self._bias(f"{name}.bias", weight, module.bias), device=self.device)

    def _matrices(self, entry: Entry, is_transposed: bool, shape: tuple[int, ...]) -> Callable[[int], QuantizedMatrix]:
        """Reads or quantizes each matrix of an entry. `shape` is the model's own; a 4-bit layer is never transposed."""
        if entry.kind == "layer":
            return self._reader(entry, (*shape[:-2], shape[-1], shape[-2]) if is_transposed else shape)
        _require_shape(entry, shape)
        stored_type = {"F16": torch.float16, "BF16": torch.bfloat16}.get(entry.format, torch.float32)
        values = self.checkpoint.read_tensor(entry.name, stored_type).reshape(-1, *shape[-2:])
        values = values.mT if is_transposed else values
        options = {"scale_type": torch.bfloat16 if stored_type == torch.bfloat16 else torch.float16, **self._options}
        if len(shape) == 2 and not is_transposed and entry.format in ("F16", "BF16", "F32"):
            options.setdefault("importance", self.checkpoint.importance(entry.name))
        return lambda expert: quantize(values[expert], **options)

    def _reader(self, layer: Entry, shape: tuple[int, ...]) -> Callable[[int], QuantizedMatrix]:
        """A writer may pad K to whole groups, and leave it to the model to know better."""
        k, padding = shape[-1], layer.shape[-1] - shape[-1]
        is_padded = 0 < padding < (layer.group_size or layer.shape[-1])
        _require_shape(layer, (*shape[:-1], k + padding) if is_padded else shape)
        read = functools.partial(self.checkpoint.expert, layer.name)
        return (lambda expert: read(expert).slice_k(0, k)) if is_padded else read

    def _bias(self, name: str, weight: Entry | None, like: Tensor | None) -> Tensor | None:
        if weight is not None and weight.has_bias:
            values = torch.as_tensor(self.checkpoint.bias(weight.name), device="cpu")
            # Some writers give every layer a bias of zeros.
            if like is None and not values.any():
                return None
            return values.to(self.device, self.model.dtype)
        if like is None:
            return None
        if name not in self.sources.by_parameter:
            raise ValueError(f"the checkpoint lacks {name!r}")
        return self._dense(name, self.sources.by_parameter[name], like)

    def _dense(self, name: str, entry: Entry, like: Tensor) -> Tensor:
        dtype = torch.float32 if not like.is_floating_point() or self._kept_in_f32 & {*name.split(".")} else like.dtype
        if entry.kind == "layer":
            self.dequantized.append(entry.name)
            read = self._reader(entry, like.shape)
            values = torch.cat([read(i).dequantize(dtype) for i in range(like.shape[:-2].numel())]).view(like.shape)
        else:
            _require_shape(entry, like.shape)
            values = self.checkpoint.read_tensor(entry.name, dtype)
        return torch.as_tensor(values, dtype=dtype if like.is_floating_point() else like.dtype, device=self.device)

    @staticmethod
    def _set(module: Any, leaf: str, values: Tensor | None) -> None:
        old = module._parameters.get(leaf)
        setattr(
            module, leaf, values if old is None or values is None else torch.nn.Parameter(values, old.requires_grad)
        )

    def _fill_experts(self, name: str, module: Any) -> None:
        entries = {stack: self._expert_entries(name, stack, len(getattr(module, stack))) for stack in _STACKS}
        biases = [
            self._bias(
                f"{name}.{stack}_bias",
                self.sources.by_parameter.get(f"{name}.{stack}"),
                getattr(module, f"{stack}_bias", None),
            )
            for stack in _STACKS
        ]
        if self.quantizing is None and all(
            entry.kind == "dense" for stack in entries.values() for row in stack for entry in row
        ):
            for (stack, rows), bias in zip(entries.items(), biases, strict=True):
                like = getattr(module, stack)
                parts = [
                    torch.cat([self.checkpoint.read_tensor(entry.name, like.dtype) for entry in row]) for row in rows
                ]
                self._set(module, stack, torch.stack(parts).view(like.shape).to(self.device))
                if bias is not None:
                    self._set(module, f"{stack}_bias", bias)
            return

        gate = None
        if hasattr(module, "_apply_gate") and not getattr(module, "has_post_expert_norm", False):
            gate = recognize_gate(module._apply_gate, getattr(module, "limit", 7.0), getattr(module, "alpha", 1.702))
        if gate is None:
            raise NotImplementedError(
                f"{name} is a {type(module).__name__}, whose way from gate and up to down is none that nybble has"
            )
        gate_up, down = (self._stack(module, getattr(module, stack), rows) for stack, rows in entries.items())
        experts = Experts(gate_up, down, gate_up_bias=biases[0], down_bias=biases[1], device=self.device, gate=gate)
        self.model.set_submodule(name, experts)

    def _expert_entries(self, name: str, stack: str, experts: int) -> list[list[Entry]]:
        """One row that holds the whole stack, or a row of layers for each expert."""
        if (whole := self.sources.by_parameter.get(f"{name}.{stack}")) is not None:
            return [[whole]]
        parts = self.sources.by_expert[name]
        for expert in range(experts):
            for part in _STACKS[stack]:
                if expert not in parts[part]:
                    raise ValueError(f"the checkpoint lacks the {part} of expert {expert} in {name!r}")
                if parts[part][expert].has_bias and self._bias("", parts[part][expert], None) is not None:
                    raise NotImplementedError(
                        f"{parts[part][expert].name!r} has a bias, for which {name!r} has no place"
                    )
        return [[parts[part][expert] for part in _STACKS[stack]] for expert in range(experts)]

    def _stack(self, module: Any, like: Tensor, rows: list[list[Entry]]) -> list[QuantizedMatrix]:
        is_transposed = getattr(module, "is_transposed", False)
        if len(rows[0][0].shape) == 3:
            return list(map(self._matrices(rows[0][0], is_transposed, like.shape), range(len(like))))
        n, k = (like.mT if is_transposed else like).shape[1:]
        return [join(self._matrices(entry, False, (n // len(row), k))(0) for entry in row) for row in rows]


def _require_shape(entry: Entry, shape: tuple[int, ...]) -> None:
    if entry.shape != tuple(shape):
        raise ValueError(f"{entry.name!r} has the shape {entry.shape}, but config.json makes it {tuple(shape)}")
