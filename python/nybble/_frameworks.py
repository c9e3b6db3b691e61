"""What differs between NumPy's arrays and torch's tensors. This is the only place that takes an address from either."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar

import numpy as np

if TYPE_CHECKING:
    import torch

    from nybble._core import View

Array: TypeAlias = "np.ndarray[Any, Any] | torch.Tensor"
SameArray = TypeVar("SameArray", "np.ndarray[Any, Any]", "torch.Tensor")

# A device is the index of a GPU, or this.
CPU = -1

DTYPES = {"float32": 1, "float16": 2, "bfloat16": 3, "float64": 4}
_E4M3 = 5


def device_name(device: int) -> str:
    return "cpu" if device == CPU else f"cuda:{device}"


def dtype_name(dtype: Any) -> str:
    """Of torch's, of NumPy's, or of a name. NumPy knows bfloat16 only through the ml_dtypes package."""
    if isinstance(dtype, str) or type(dtype).__module__ == "torch":
        return str(dtype).removeprefix("torch.")
    return str(np.dtype(dtype))


def choose(what: str, name: str, choices: dict[str, int]) -> int:
    if name not in choices:
        raise ValueError(f"{what} is {name!r}; use {', '.join(choices)}")
    return choices[name]


def wrong_dtype(name: str, dtype: Any) -> TypeError:
    return TypeError(f"{name} has the type {dtype}; use float32, float16 or bfloat16")


class Framework(Protocol):
    def view(self, name: str, array: Any, device: int, copies: list[Any] | None) -> View:
        """An array of [..., columns] as a matrix. One that cannot be viewed so is copied, and kept in `copies`."""

    def dense(self, name: str, array: Any, dtype: str, device: int) -> Any:
        """A contiguous array of that type: the same one if it is that already."""

    def address(self, array: Any) -> int: ...
    def empty(self, like: Any, shape: tuple[int, ...], dtype: Any = None) -> Any: ...
    def stream(self, device: int) -> int: ...
    def threads(self) -> int: ...

    def require_no_tangents(self) -> None:
        """Refuses a product whose derivative would be lost without a word."""

    def without_gradient(self, y: Any, *inputs: Any) -> Any:
        """y, such that a backward pass through it fails, and does not leave the inputs' gradients short."""


class NumPy:
    def view(self, name: str, array: Any, device: int, copies: list[Any] | None) -> View:
        self._require_on(name, array, device)
        if str(array.dtype) not in DTYPES:
            raise wrong_dtype(name, array.dtype)
        if array.ndim == 0:
            raise ValueError(f"{name} is a scalar; it needs at least one dimension")
        rows = array.reshape(int(np.prod(array.shape[:-1])), array.shape[-1])
        size = array.itemsize
        if not rows.flags.aligned or (rows.shape[1] > 1 and rows.strides[1] != size):
            rows = rows.copy()
        if copies is not None:
            copies.append(rows)
        elif rows.size > 0 and not (rows.flags.writeable and np.may_share_memory(rows, array)):
            raise ValueError(f"{name} must be writable, with rows that are contiguous and evenly spaced")
        return rows.ctypes.data, DTYPES[str(array.dtype)], rows.shape[0], rows.shape[1], rows.strides[0] // size

    def dense(self, name: str, array: Any, dtype: str, device: int) -> Any:
        self._require_on(name, array, device)
        return np.require(array, dtype, ["C", "A"])

    def address(self, array: Any) -> int:
        return int(array.ctypes.data)

    def empty(self, like: Any, shape: tuple[int, ...], dtype: Any = None) -> Any:
        return np.empty(shape, like.dtype if dtype is None else dtype)

    def stream(self, device: int) -> int:
        return 0

    def threads(self) -> int:
        return 0

    def require_no_tangents(self) -> None:
        pass

    def without_gradient(self, y: Any, *inputs: Any) -> Any:
        return y

    @staticmethod
    def _require_on(name: str, array: Any, device: int) -> None:
        if not isinstance(array, np.ndarray):
            raise TypeError(f"{name} is a {type(array).__name__}; with a NumPy x it must be a NumPy array")
        if device != CPU:
            raise ValueError(
                f"{name} is a NumPy array, and the matrix is on {device_name(device)}; pass a tensor there"
            )


class Torch:
    def __init__(self) -> None:
        import torch

        self._torch = torch
        self._tensor = torch.Tensor
        self._forward_ad = torch.autograd.forward_ad
        self._dtypes = {getattr(torch, name): code for name, code in DTYPES.items()} | {torch.float8_e4m3fn: _E4M3}

    def view(self, name: str, array: Any, device: int, copies: list[Any] | None) -> View:
        self._require_on(name, array, device)
        dtype = self._dtypes.get(array.dtype)
        if dtype is None:
            raise wrong_dtype(name, array.dtype)
        shape = array.shape
        if not shape:
            raise ValueError(f"{name} is a scalar; it needs at least one dimension")
        if array.is_neg():
            raise ValueError(f"{name} is negated lazily; pass its resolve_neg()")
        columns = shape[-1]
        if columns > 0 and array.is_contiguous():
            return array.data_ptr(), dtype, shape.numel() // columns, columns, columns
        rows = array.reshape(shape[:-1].numel(), columns)
        if rows.stride(1) != 1:
            rows = rows.contiguous()
        if copies is not None:
            copies.append(rows)
        elif rows.data_ptr() != array.data_ptr():
            raise ValueError(f"{name} must have rows that are contiguous and evenly spaced")
        return rows.data_ptr(), dtype, rows.shape[0], columns, rows.stride(0)

    def dense(self, name: str, array: Any, dtype: str, device: int) -> Any:
        self._require_on(name, array, device)
        return array.to(getattr(self._torch, dtype)).contiguous()

    def address(self, array: Any) -> int:
        return int(array.data_ptr())

    def empty(self, like: Any, shape: tuple[int, ...], dtype: Any = None) -> Any:
        return like.new_empty(shape, dtype=getattr(self._torch, dtype) if isinstance(dtype, str) else dtype)

    def stream(self, device: int) -> int:
        # What Triton and Inductor call. The public current_stream() costs more than a launch.
        return 0 if device == CPU else self._torch._C._cuda_getCurrentRawStream(device)

    def threads(self) -> int:
        return self._torch.get_num_threads()

    # The modules' own rules run their products with forward mode switched off.
    def require_no_tangents(self) -> None:
        if self._forward_ad._current_level >= 0 and self._torch._C._is_fwd_grad_enabled():
            raise NotImplementedError(
                "a bare or exported product gives no tangent in forward-mode differentiation; call the modules of "
                "nybble.torch"
            )

    def without_gradient(self, y: Any, *inputs: Any) -> Any:
        if not self._torch.is_grad_enabled() or not any(one is not None and one.requires_grad for one in inputs):
            return y
        message = b"a bare product of nybble's has no gradient; call the modules of nybble.torch, or detach its inputs"
        return self._torch._C._functions.DelayedError(message, 1)(y.detach().requires_grad_())

    def _require_on(self, name: str, array: Any, device: int) -> None:
        if not isinstance(array, self._tensor):
            raise TypeError(f"{name} is a {type(array).__name__}; with a tensor for x it must be a tensor")
        if not (array.is_cpu if device == CPU else array.is_cuda and array.get_device() == device):
            raise ValueError(f"{name} is on {array.device}; it must be on {device_name(device)}")


_frameworks: dict[type, Framework] = {np.ndarray: NumPy()}


def framework_of(name: str, array: Any) -> Framework:
    kind = type(array)
    if kind not in _frameworks:
        if isinstance(array, np.ndarray):
            _frameworks[kind] = NumPy()
        elif "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor):
            _frameworks[kind] = Torch()
        else:
            raise TypeError(f"{name} is a {kind.__name__}; it must be a NumPy array or a torch tensor")
    return _frameworks[kind]


def new_array(shape: tuple[int, ...], dtype: Any, device: int = CPU) -> Any:
    """A tensor for one of torch's types or on a GPU, and otherwise a NumPy array."""
    if device == CPU and type(dtype).__module__ != "torch":
        return np.empty(shape, dtype)
    import torch

    return torch.empty(shape, dtype=getattr(torch, dtype_name(dtype)), device=device_name(device))
