"""Fuses q, k and v, and gate and up, in a way that a model's user need not know of.

Unlike fusing.py it keeps every module and name. The layers of a group give up their blobs for one, and take them back
for good as soon as anything asks for a blob: an adapter, training, new weights, or a move to another device.
"""

from __future__ import annotations

import copy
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
from nybble._transformers.fusing import QKV, gate_of, joined_bias
from nybble.torch import Linear, _saving
from nybble.torch._derivatives import is_transformed

_BLOB = ("weight", "_descriptor")
_GATE_AND_UP = ("gate_proj", "up_proj")

_lock = threading.RLock()


class _Joint:
    """It refers to its members weakly, since a cycle would keep their memory after `del model`."""

    def __init__(self, members: Sequence[Linear], layer: Linear) -> None:
        self.layer = layer
        self.widths = [member.out_features for member in members]
        self.members: list[Any] = [weakref.ref(member) for member in members]
        self.sharing: Sequence[Any] = []  # the members, while their attention runs
        self.waiting: dict[int, tuple[Tensor, Tensor]] = {}  # an x and its sums, for each place that has yet to ask

    def multiply(self, x: Tensor, members: Sequence[Any]) -> Tensor:
        """Biases and options stay the members' own."""
        return self.layer._multiply(x, joined_bias(members), members[0].batch_invariant, members[0].activations)

    def part(self, sums: Tensor, place: int) -> Tensor:
        return sums.narrow(-1, sum(self.widths[:place]), self.widths[place]).contiguous()

    def rows(self, matrix: QuantizedMatrix, place: int) -> QuantizedMatrix:
        return matrix.slice_n(sum(self.widths[:place]), sum(self.widths[: place + 1]))


class _Mixed(torch.nn.Module):
    """A pickle or a copy holds such a module as it was before it was joined, and joins it anew."""

    @classmethod
    def _class_apart(cls) -> type:
        return cls.__bases__[-1] if cls.__module__ == __name__ else cls

    def __reduce_ex__(self, protocol: Any) -> Any:
        return object.__new__, (self._class_apart(),), self.__getstate__()


class JoinedLinear(_Mixed, Linear):
    """A `Linear` whose weights lie in a joint. Once that is None, it is like any other."""

    _joint: _Joint | None = None
    _place: int

    def _split(self) -> None:
        with _lock:
            if (joint := self._joint) is None:
                return
            matrix = joint.layer.packed().unpack()
            for member in (self, *(reference() for reference in joint.members)):
                if member is not None and member._joint is joint:
                    rows = joint.rows(matrix, member._place)
                    own = Linear(rows, device=joint.layer.weight.device)
                    vars(member).update({name: vars(own)[name] for name in _BLOB}, _joint=None)

    def __getattr__(self, name: str) -> Any:
        if name not in _BLOB or self._joint is None:
            return super().__getattr__(name)
        self._split()
        return getattr(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _BLOB:
            self._split()
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        holder = self if self._joint is None else self._joint.layer
        state = {
            name: one for name, one in vars(self).items() if name not in ("_joint", "_place", "_compiled_call_impl")
        }
        return state | {"weight": holder.weight.new_empty(0), "_matrices": self._unpack()}

    def _unpack(self) -> list[QuantizedMatrix]:
        joint = self._joint
        return super()._unpack() if joint is None else [joint.rows(joint.layer.packed().unpack(), self._place)]

    def _blob_bytes(self) -> int:
        joint = self._joint
        return (
            super()._blob_bytes()
            if joint is None
            else joint.layer._blob_bytes() * self.out_features // sum(joint.widths)
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        if (joint := self._joint) is not None and fn(joint.layer.weight[:0]).device == joint.layer.weight.device:
            return torch.nn.Module._apply(self, fn, recurse)  # type: ignore[no-untyped-call]
        return super()._apply(fn, recurse)

    def train(self, mode: bool = True) -> Any:
        """A group must not part between a forward pass and its backward pass."""
        if mode:
            self._split()
        return super().train(mode)

    def forward(self, input: Tensor) -> Tensor:
        joint = self._joint
        if joint is None or joint.layer.gate is not None:
            return super().forward(input)
        ready = joint.waiting.pop(self._place, None) if joint.waiting else None
        if ready is None or ready[0] is not input:
            if not (members := joint.sharing):
                sums = joint.layer._multiply(input, None, self.batch_invariant, self.activations)
                own = joint.part(sums, self._place)
                return own if self.bias is None else (own + self.bias).to(own.dtype)
            ready = input, joint.multiply(input, members)
            joint.waiting.update({place: ready for place in range(len(members)) if place != self._place})
        return joint.part(ready[1], self._place)


def _is_watched(module: Any) -> bool:
    """Whether code that is not the module's own would notice if its call were left out, or could change its input."""
    hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return (
        bool(hooks or modules._global_forward_hooks or modules._global_forward_pre_hooks)
        or "forward" in module.__dict__
    )


def _joint_of(members: Sequence[Any]) -> _Joint | None:
    """None unless one product can stand for the calls of all these."""
    joint: _Joint | None = members[0]._joint if type(members[0]) is JoinedLinear else None
    for place, one in enumerate(members):
        if type(one) is not JoinedLinear or one._joint is not joint or one._place != place or _is_watched(one):
            return None
    return joint if len({(one.batch_invariant, one.activations) for one in members}) == 1 else None


class _Owner(_Mixed):
    """It is mixed into the class of the module that has the layers."""

    def _restorer(self) -> Callable[[Any, dict[str, Any]], None]:
        is_joined = any(getattr(child, "_joint", None) for child in self.children())
        return _restore_joined if is_joined else torch.nn.Module.__setstate__

    def __reduce_ex__(self, protocol: Any) -> Any:
        return *super().__reduce_ex__(protocol), None, None, self._restorer()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin: Any = object.__new__(self._class_apart())
        memo[id(self)] = twin
        self._restorer()(twin, copy.deepcopy(self.__getstate__(), memo))
        return twin


def _restore_joined(module: Any, state: dict[str, Any]) -> None:
    module.__setstate__(state)
    join_layers(module)


class _Attention(_Owner):
    """While its own code runs, the first of the three layers to see an x multiplies for all."""

    def forward(self, *arguments: Any, **options: Any) -> Any:
        members = [self._modules.get(name) for name in QKV]
        if (joint := _joint_of(members)) is None:
            return super().forward(*arguments, **options)
        joint.sharing = members
        try:
            return super().forward(*arguments, **options)
        finally:
            joint.sharing = []
            joint.waiting.clear()


class _Mlp(_Owner):
    _probed: tuple[Any, ...]

    def forward(self, x: Tensor) -> Any:
        members: list[Any] = [self._modules.get(name) for name in _GATE_AND_UP]
        joint = _joint_of(members)
        if joint is None or self.training or is_transformed() or _is_watched(self.act_fn):
            return super().forward(x)
        theirs, code, activation = self._probed
        if theirs.forward is not code or type(self.act_fn) is not activation:
            return super().forward(x)
        return self.down_proj(joint.multiply(x, members))  # type: ignore[operator]


@functools.cache
def _mixed(mixin: type, theirs: type, probed: tuple[Any, ...]) -> type:
    return type(theirs.__name__, (mixin, theirs), {"__module__": __name__, "_probed": probed})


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
    joint = _Joint(members, Linear(matrix, device=members[0].weight.device, gate=gate))
    for place, member in enumerate(members):
        del member.weight, member._descriptor
        member.__class__, member._joint, member._place = JoinedLinear, joint, place
    theirs = owner.__class__
    owner.__class__ = _mixed(mixin, theirs, (theirs, theirs.forward, owner.act_fn.__class__) if gate else ())


def join_layers(model: torch.nn.Module) -> None:
    for module in model.modules():
        if not type(module).__module__.startswith("transformers.") or "forward" in vars(module):
            continue
        if getattr(module, "is_causal", False):
            _join(module, _Attention, QKV)
        elif gate := gate_of(module):
            _join(module, _Mlp, _GATE_AND_UP, gate)
