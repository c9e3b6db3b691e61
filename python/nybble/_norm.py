from __future__ import annotations

from typing import TYPE_CHECKING, Any

from nybble import _core
from nybble._frameworks import framework_of
from nybble._packed import open_device

if TYPE_CHECKING:
    from torch import Tensor


def rms_norm(
    x: Tensor,
    weight: Tensor,
    epsilon: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """x / sqrt(mean(x ** 2) + epsilon) * (weight_offset + weight), along the last axis. It records no gradient.

    It is for CUDA, where it lets the product after it start early. x is first added to any `residual`, in place, and
    that sum takes its place.
    """
    framework = framework_of("x", x)
    if not getattr(x, "is_cuda", False):
        raise NotImplementedError("rms_norm is for tensors on CUDA, where it keeps launches overlapped")
    framework.require_no_tangents()
    device = x.get_device()
    alive: list[Any] = []
    y: Tensor = framework.empty(x, x.shape) if out is None else out
    _core.rms_norm(
        open_device(device),
        framework.view("x", x, device, alive),
        framework.view("the weight", weight, device, alive),
        framework.view("the result", y, device, None),
        epsilon,
        weight_offset,
        None if residual is None else framework.view("the residual", residual, device, None),
        framework.stream(device),
    )
    return y
