"""Fuses q, k and v, and gate and up, in a way that a model's user need not know of.

Unlike fusing.py it keeps every module and name. The layers of a group give up their blobs for one, and take them back
for good as soon as anything asks for one: an adapter, saving, or a move to another device.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import module as modules

from nybble._matrix import QuantizedMatrix, join
from nybble._packed import Gate
from nybble._transformers.fusing import QKV, gate_of
from nybble.torch import Linear, _saving
from nybble.torch._derivatives import is_transformed

_BLOB = ("weight", "_descriptor")

_lock = threading.RLock()


class _Joint:
    """It refers to modules weakly, since a cycle would keep their memory after `del model`."""

    def __init__(self, owner: torch.nn.Module, members: Sequence[Linear], layer: Linear) -> None:
        self.layer = layer
        self.widths = [member.out_features for member in members]
        self.sharing: Sequence[Any] = []  # the members, while their attention runs
        self.waiting: dict[int, tuple[Tensor, Tensor]] = {}  # an x and its sums, for each place that has yet to ask
        self._owner = weakref.ref(owner)
        self._members = [weakref.ref(member) for member in members]

    def multiply(self, x: Tensor, members: Sequence[Any]) -> Tensor:
        """Biases and options stay the members' own."""
        bias = None
        if given := [one.bias for one in members if one.bias is not None]:
            bias = torch.cat(
                [given[0].new_zeros(one.out_features) if one.bias is None else one.bias for one in members]
            )
        return self.layer._multiply(x, bias, members[0].batch_invariant, members[0].activations)

    def part(self, sums: Tensor, place: int) -> Tensor:
        return sums.narrow(-1, sum(self.widths[:place]), self.widths[place]).contiguous()

    def serves(self, members: Sequence[Any]) -> bool:
        if not all(
            type(one) is JoinedLinear and one._joint is self and one._place == place
            for place, one in enumerate(members)
        ):
            return False
        return len({(one.batch_invariant, one.activations) for one in members}) == 1

    def split(self) -> None:
        with _lock:
            matrix, first = self.layer.packed().unpack(), 0
            for reference, width in zip(self._members, self.widths, strict=True):
                if type(member := reference()) is JoinedLinear:
                    member._pack([matrix.slice_n(first, first + width)], self.layer.weight.device)
                    _leave(member, Linear)
                first += width
            if isinstance(owner := self._owner(), _Owner):
                _leave(owner, type(owner).__bases__[1])


def _leave(module: Any, kind: type) -> None:
    module.__class__ = kind
    for name in ("_joint", "_place"):
        vars(module).pop(name, None)


class _InJoint(torch.nn.Module):
    _joint: _Joint

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._joint.split()
        return self.__reduce_ex__(protocol)


class JoinedLinear(_InJoint, Linear):
    """A `Linear` whose weights lie in a joint."""

    _place: int

    def __getattr__(self, name: str) -> Any:
        if name not in _BLOB:
            return super().__getattr__(name)
        self._joint.split()
        return getattr(self, name)

    def _blob_bytes(self) -> int:
        return self._joint.layer._blob_bytes() * self.out_features // sum(self._joint.widths)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        blob = self._joint.layer.weight
        if fn(blob[:0]).device == blob.device:
            return torch.nn.Module._apply(self, fn, recurse)  # type: ignore[no-untyped-call]
        self._joint.split()
        return self._apply(fn, recurse)

    def forward(self, input: Tensor) -> Tensor:
        joint = self._joint
        if joint.layer.gate is not None:
            joint.split()
            return self.forward(input)
        ready = joint.waiting.pop(self._place, None) if joint.waiting else None
        if ready is None or ready[0] is not input:
            if not (members := joint.sharing):
                own = joint.part(
                    joint.layer._multiply(input, None, self.batch_invariant, self.activations), self._place
                )
                return own if self.bias is None else (own + self.bias).to(own.dtype)
            sums = joint.multiply(input, members)
            joint.waiting.update({place: (input, sums) for place in range(len(members)) if place != self._place})
            ready = input, sums
        return joint.part(ready[1], self._place)


class _Owner(_InJoint):
    """It is mixed into the class of the module that has the layers."""


class _Attention(_Owner):
    """While its own code runs, the first of the three layers to see an x multiplies for all."""

    def forward(self, *arguments: Any, **options: Any) -> Any:
        theirs, joint, members = super().forward, self._joint, [self._modules[name] for name in QKV]
        # The compiler refuses side effects under gradient checkpointing.
        if not joint.serves(members) or (torch.compiler.is_compiling() and torch.is_grad_enabled()):
            return theirs(*arguments, **options)
        joint.sharing = members
        try:
            return theirs(*arguments, **options)
        finally:
            joint.sharing = []
            joint.waiting.clear()


class _Mlp(_Owner):
    _activation: type

    def forward(self, x: Tensor) -> Any:
        theirs, joint = super().forward, self._joint
        gate, up, activation, down = (self._modules[name] for name in ("gate_proj", "up_proj", "act_fn", "down_proj"))
        is_watched = (
            modules._global_forward_hooks
            or modules._global_forward_pre_hooks
            or any(map(_has_hooks, (gate, up, activation)))
        )
        if (
            joint.serves([gate, up])
            and type(activation) is self._activation
            and not is_watched
            and not is_transformed()
        ):
            return down(joint.multiply(x, [gate, up]))  # type: ignore[misc]
        return theirs(x)


def _has_hooks(module: Any) -> bool:
    hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(hooks) or "forward" in module.__dict__


@functools.cache
def _mixed(mixin: type, theirs: type, activation: type | None) -> type:
    return type(theirs.__name__, (mixin, theirs), {"__module__": __name__, "_activation": activation})


def _comes_back_alike(parts: Sequence[QuantizedMatrix], joined: QuantizedMatrix) -> bool:
    """Joining widens formats that differ, and the model would then be saved otherwise."""
    first = 0
    for part in parts:
        before, after = _saving.to_tensors(part.slice_n(0, 1)), _saving.to_tensors(joined.slice_n(first, first + 1))
        if before.keys() != after.keys() or any(
            one.dtype != after[name].dtype or not one.equal(after[name]) for name, one in before.items()
        ):
            return False
        first += part.n
    return True


def _join(owner: Any, mixin: type, names: Sequence[str], gate: Gate | None = None) -> None:
    members: list[Any] = [owner._modules.get(name) for name in names]
    if any(
        type(one) is not Linear or one.gate is not None or one.weight.device != members[0].weight.device
        for one in members
    ):
        return
    parts = [member.packed().unpack() for member in members]
    try:
        matrix = join(parts)
    except ValueError:
        return
    if not _comes_back_alike(parts, matrix):
        return
    joint = _Joint(owner, members, Linear(matrix, device=members[0].weight.device, gate=gate))
    for place, member in enumerate(members):
        del member.weight, member._descriptor
        member.__class__, member._joint, member._place = JoinedLinear, joint, place
    owner.__class__ = _mixed(mixin, owner.__class__, gate and owner.act_fn.__class__)
    owner._joint = joint


def join_layers(model: torch.nn.Module) -> None:
    for module in model.modules():
        if not type(module).__module__.startswith("transformers.") or "forward" in vars(module):
            continue
        if getattr(module, "is_causal", False):
            _join(module, _Attention, QKV)
        elif gate := gate_of(module):
            _join(module, _Mlp, ("gate_proj", "up_proj"), gate)
