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
    sum_out: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """x / sqrt(mean(x ** 2) + epsilon) * (weight_offset + weight), along the last axis. It has no gradient.

    It is for CUDA, where it lets the product after it start early. Any `residual` is first added to x, and that sum
    takes x's place. The sum is stored in `sum_out`, or else in the residual.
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
        None
        if residual is None
        else framework.view("the residual", residual, device, None if sum_out is None else alive),
        None if sum_out is None else framework.view("the sum", sum_out, device, None),
        framework.stream(device),
    )
    return framework.without_gradient(y, x, weight, residual)  # type: ignore[no-any-return]
