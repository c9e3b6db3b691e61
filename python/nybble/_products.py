"""Products, on NumPy arrays or torch tensors. They have no gradient: the modules of `nybble.torch` do."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Literal, TypeAlias

from nybble import _core
from nybble._frameworks import CPU, Array, Framework, SameArray, choose, dtype_name, framework_of
from nybble._packed import PackedMatrix

Activations: TypeAlias = Literal["int16", "int8", "f32", "fp8"]

_ACTIVATIONS = {"int16": 0, "int8": 1, "f32": 2, "fp8": 3}
_ID_TYPES = {"int32": 0, "int64": 1}


@dataclass(frozen=True, eq=False)
class ExpertLayer:
    gate_up: PackedMatrix  # packed with a Gate; if that is ungated, up alone
    down: PackedMatrix
    _: KW_ONLY
    gate_up_bias: Array | None = None  # [experts, n]
    down_bias: Array | None = None


def checked_activations(activations: Activations) -> Activations:
    choose("activations", activations, _ACTIVATIONS)
    return activations


def _require_packed(w: Any) -> None:
    if not isinstance(w, PackedMatrix):
        raise TypeError(f"the matrix is a {type(w).__name__}; it must be a PackedMatrix, as from pack()")


def _allocate(framework: Framework, like: Any, alive: list[Any], size: int) -> int:
    alive.append(framework.empty(like, (size,), "uint8"))
    return framework.address(alive[-1])


def _view_of_scales(framework: Framework, x: Any, scales: Any, device: int, alive: list[Any]) -> _core.View:
    scales = framework.dense("x_scales", scales, "float32", device)
    rows, own = ([size for size in shape if size != 1] for shape in (x.shape[:-1], scales.shape))
    if own not in ([], rows, [math.prod(rows)]):
        raise ValueError(f"x is {tuple(x.shape)} and x_scales {tuple(scales.shape)}; give one for each row, or for all")
    alive.append(scales)
    return framework.view("x_scales", scales.reshape(-1, 1), device, alive)


def matmul(
    x: SameArray,
    w: PackedMatrix,
    *,
    bias: SameArray | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    c: SameArray | None = None,
    out: SameArray | None = None,
    dtype: Any = None,
    batch_invariant: bool = False,
    activations: Activations = "int16",
    x_scales: SameArray | None = None,
) -> SameArray:
    """alpha * x @ w.T + beta * c + bias, for an x of [..., k] on w's device. The result has x's type, or `dtype`.

    On CUDA, x may be float8_e4m3fn, with `x_scales`: one for each row, or one for all. That implies
    `activations="fp8"`, and the result is bfloat16 by default.
    """
    _require_packed(w)
    framework = framework_of("x", x)
    framework.require_no_tangents()
    device = w._device
    alive: list[Any] = []
    x_view = framework.view("x", x, device, alive)
    kind = choose("activations", activations, _ACTIVATIONS)
    if x.itemsize == 1:
        kind, dtype = _ACTIVATIONS["fp8"], dtype or "bfloat16"
    scales = None if x_scales is None else _view_of_scales(framework, x, x_scales, device, alive)
    y: Any = framework.empty(x, (*x.shape[:-1], w._outputs), dtype) if out is None else out
    _core.matmul(
        x_view,
        scales,
        w._handle,
        framework.view("the result", y, device, None),
        alpha=alpha,
        beta=beta,
        c=None if c is None else framework.view("c", c, device, alive),
        bias=None if bias is None else framework.view("the bias", bias, device, alive),
        stream=framework.stream(device),
        allocator=partial(_allocate, framework, x, alive),
        batch_invariant=batch_invariant,
        threads=framework.threads() if device == CPU else 0,
        activations=kind,
        blob_unchanged=w._unchanged,
    )
    return framework.without_gradient(y, x, bias, c, x_scales)  # type: ignore[no-any-return]


def _multiply_routed(
    x: Any,
    products: list[PackedMatrix],
    biases: list[Any],
    ids: Any,
    weights: Any,
    *,
    weights_on_input: bool,
    alpha: float,
    beta: float,
    c: Any,
    out: Any,
    dtype: Any,
    batch_invariant: bool,
    activations: Activations,
) -> Any:
    for w in products:
        _require_packed(w)
    framework = framework_of("x", x)
    framework.require_no_tangents()
    device = products[0]._device
    alive: list[Any] = []
    x_view = framework.view("x", x, device, alive)
    framework_of("ids", ids)
    id_type = dtype_name(ids.dtype)
    if id_type not in _ID_TYPES or ids.ndim == 0:
        raise TypeError(f"ids is {ids.dtype} {tuple(ids.shape)}; it must be int32 or int64, of [..., choices]")
    if x.shape[:-1] not in (ids.shape[:-1], ids.shape):
        raise ValueError(f"x is {tuple(x.shape)} and ids {tuple(ids.shape)}; x needs a row for each token or each id")
    ids = framework.dense("ids", ids, id_type, device)
    if weights is not None:
        weights = framework.dense("weights", weights, "float32", device)
        if weights.shape != ids.shape:
            raise ValueError(f"weights is {tuple(weights.shape)} and ids {tuple(ids.shape)}; they must agree")
    rows = ids.shape if weights is None else ids.shape[:-1]
    y = framework.empty(x, (*rows, products[-1].outputs), dtype) if out is None else out
    _core.multiply_routed(
        x_view,
        [w._handle for w in products],
        [None if bias is None else framework.view("the bias", bias, device, alive) for bias in biases],
        framework.view("the result", y, device, None),
        alpha=alpha,
        beta=beta,
        c=None if c is None else framework.view("c", c, device, alive),
        tokens=math.prod(ids.shape[:-1]),
        choices=ids.shape[-1],
        ids=framework.address(ids),
        id_type=_ID_TYPES[id_type],
        weights=0 if weights is None else framework.address(weights),
        weights_on_input=weights_on_input,
        stream=framework.stream(device),
        allocator=partial(_allocate, framework, x, alive),
        batch_invariant=batch_invariant,
        threads=framework.threads(),
        activations=choose("activations", activations, _ACTIVATIONS),
        blob_unchanged=all(w._unchanged for w in products),
    )
    return framework.without_gradient(y, x, weights, c, *biases)


def routed_matmul(
    x: SameArray,
    w: PackedMatrix,
    ids: SameArray,
    weights: SameArray | None = None,
    *,
    weights_on_input: bool = False,
    bias: SameArray | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    c: SameArray | None = None,
    out: SameArray | None = None,
    dtype: Any = None,
    batch_invariant: bool = False,
    activations: Activations = "int16",
) -> SameArray:
    """Multiplies each token by the experts that `ids`, [..., choices], names. An id outside the stack adds nothing.

    x is [..., k] or [..., choices, k]. The result is [..., choices, n], or with `weights` their sum, [..., n].
    `weights_on_input` weights each row of x instead of its product. Alpha, beta and c apply last.
    """
    y: SameArray = _multiply_routed(
        x,
        [w],
        [bias],
        ids,
        weights,
        weights_on_input=weights_on_input,
        alpha=alpha,
        beta=beta,
        c=c,
        out=out,
        dtype=dtype,
        batch_invariant=batch_invariant,
        activations=activations,
    )
    return y


def expert_block(
    x: SameArray,
    layer: ExpertLayer,
    ids: SameArray,
    weights: SameArray | None = None,
    *,
    weights_on_input: bool = False,
    alpha: float = 1.0,
    beta: float = 0.0,
    c: SameArray | None = None,
    out: SameArray | None = None,
    dtype: Any = None,
    batch_invariant: bool = False,
    activations: Activations = "int16",
) -> SameArray:
    """As `routed_matmul`, through gate and up and then down."""
    products, biases = [layer.gate_up, layer.down], [layer.gate_up_bias, layer.down_bias]
    y: SameArray = _multiply_routed(
        x,
        products,
        biases,
        ids,
        weights,
        weights_on_input=weights_on_input,
        alpha=alpha,
        beta=beta,
        c=c,
        out=out,
        dtype=dtype,
        batch_invariant=batch_invariant,
        activations=activations,
    )
    return y
