"""What it takes for a module to hold packed weights: moving, copying, saving and loading them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nybble._frameworks import Array
from nybble._matrix import QuantizedMatrix
from nybble._packed import Gate, PackedMatrix, pack_experts
from nybble.torch import _saving
from nybble.torch._blobs import attach, mark_unchanged, marked_descriptor
from nybble.torch._gradients import describe_gate


def refuse_adapter(state_dict: dict[str, Any], prefix: str, remedy: str) -> None:
    """PEFT loads an adapter leniently, so a part that found no place would be dropped without a word."""
    for key in state_dict:
        if key.startswith(prefix) and "lora_" in key.removeprefix(prefix):
            raise NotImplementedError(f"{key} adapts packed weights; load the model with {remedy} to apply it")


class PackedModule(torch.nn.Module):
    """`weight` is the blob: bytes in the private layout of its device.

    It is no buffer, since DistributedDataParallel would broadcast that before every forward.
    """

    weight: Tensor
    bias: Any
    replaces_transposed = False  # whether the weights that it stands for in a model had the inputs first
    _is_hf_initialized = True  # so that transformers does not fill it with random numbers

    def __init__(
        self,
        matrices: Sequence[QuantizedMatrix],
        bias: Array | None,
        gate: Gate | None,
        device: str | torch.device,
        is_stack: bool,
    ) -> None:
        torch.nn.Module.__init__(self)  # and not that of a torch.nn.Linear, which would make dense weights
        self.gate = gate
        self._gate_text = describe_gate(gate)
        self._is_stack = is_stack
        self._pack(matrices, device)
        packed = self.packed()
        self._shape = packed.experts, packed.n, packed.k
        self.register_parameter("bias", None)
        if bias is not None:
            wanted = (packed.experts, packed.n) if is_stack else (packed.n,)
            if tuple(bias.shape) != wanted:
                raise ValueError(f"the bias has the shape {tuple(bias.shape)}; it must be {wanted}")
            values = torch.asarray(bias, device=self.weight.device, copy=True, requires_grad=False)
            self.bias = torch.nn.Parameter(values, requires_grad=False)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _saving.NAMES and isinstance(value, Tensor):  # as from torch.func.functional_call
            raise AttributeError(f"{name} is no attribute of a packed layer, and would be ignored; use load_state_dict")
        super().__setattr__(name, value)

    def packed(self) -> PackedMatrix:
        attached = attach(self.weight, self._descriptor)
        return PackedMatrix(attached._handle, attached._device, self.weight, unchanged=False)

    def _blob_bytes(self) -> int:
        return self.weight.nbytes

    def _unpack(self) -> list[QuantizedMatrix]:
        packed = self.packed()
        return [packed.expert(index).unpack() for index in range(packed.experts)]

    def _pack(self, matrices: Sequence[QuantizedMatrix], device: str | torch.device) -> None:
        with torch.inference_mode(False):
            packed = pack_experts(matrices, device, gate=self.gate)
            self._hold(torch.as_tensor(packed._blob, device=packed.device))
        self._descriptor = packed._handle.descriptor().hex()
        mark_unchanged(self.weight, self._descriptor)

    def _hold(self, blob: Any) -> None:
        blob._dynamo_static_input_type = "unguarded"  # or a compiled CUDA graph would copy it for each replay
        self.weight = blob

    # Each kind of device has its own layout, so moving to another is packing anew.
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        source, target = self.weight.device, fn(self.weight[:0]).device
        if source.type != target.type and "meta" not in (source.type, target.type):
            self._pack(self._unpack(), target)
            return super()._apply(fn, recurse)
        was_marked = marked_descriptor(self.weight) is not None
        self._hold(fn(self.weight))
        if was_marked and source != target and target.type == "cuda":
            torch.cuda.synchronize(target)
            mark_unchanged(self.weight, self._descriptor)
        return super()._apply(fn, recurse)

    # A pickle may be read by another build, or on another kind of device.
    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        return state | {"weight": self.weight.new_empty(0), "_matrices": self._unpack()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        matrices = state.pop("_matrices")
        super().__setstate__(state)
        self._pack(matrices, self.weight.device)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, tensor in self._tensors().items():
            destination[prefix + name] = tensor

    def _tensors(self) -> dict[str, Tensor]:
        matrices = self._unpack()
        return _saving.stack_to_tensors(matrices) if self._is_stack else _saving.to_tensors(matrices[0])

    def _matrices_of(self, saved: dict[str, Tensor]) -> list[QuantizedMatrix]:
        return _saving.stack_from_tensors(saved) if self._is_stack else [_saving.from_tensors(saved)]

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        refuse_adapter(state_dict, prefix, f'ignore=["{prefix.removesuffix(".").rpartition(".")[2]}"]')
        saved = {name: state_dict.pop(prefix + name) for name in _saving.NAMES if prefix + name in state_dict}
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        if missing := [prefix + name for name in _saving.REQUIRED if name not in saved]:
            missing_keys += missing
            return
        try:
            matrices = self._matrices_of(saved)
            if (shape := (len(matrices), matrices[0].n, matrices[0].k)) != self._shape:
                raise ValueError(f"they have (experts, n, k) of {shape}, and the module has {self._shape}")
            self._pack(matrices, self.weight.device)
        except (ValueError, IndexError, TypeError) as error:
            error_msgs.append(f"the tensors {prefix}weight_* cannot be loaded: {error}")
