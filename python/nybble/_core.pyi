from collections.abc import Callable, Sequence
from os import PathLike
from typing import TypeAlias

# address, dtype, rows, columns, row stride
View: TypeAlias = tuple[int, int, int, int, int]
# address, bytes
Memory: TypeAlias = tuple[int, int]
# Takes a number of bytes, and gives the address of that much memory, which it keeps alive.
Allocator: TypeAlias = Callable[[int], int]

version: str

class Arrays:
    n: int
    k: int
    group_size: int
    groups: int
    scale_type: int
    signed_codes: bool
    subscale_type: int
    scale_span: int
    scales_divide: bool
    code_bits: int
    float_codes: bool
    # These are addresses, and 0 for an array that is absent.
    codes: int
    scales: int
    zeros: int
    float_zeros: int
    offsets: int
    table: int
    group_index: int
    subscales: int
    suboffsets: int

class Matrix:
    def __init__(self, arrays: Arrays, /) -> None: ...
    def arrays(self) -> Arrays: ...
    def wide_arrays(self) -> Arrays: ...
    def dequantize(self, to: View, /) -> None: ...
    def slice_n(self, begin: int, end: int, /) -> Matrix: ...
    def slice_k(self, begin: int, end: int, /) -> Matrix: ...

def join(parts: Sequence[Matrix], /) -> Matrix: ...
def quantize(
    weights: View,
    group_size: int,
    scale_type: int,
    zero_points: bool,
    search_scales: bool,
    importance: View,
    code_bits: int,
    /,
) -> Matrix: ...

class Entry:
    kind: int
    name: str
    format: str
    shape: list[int]
    group_size: int
    bytes: int
    has_bias: bool
    problem: str
    data: int

class Checkpoint:
    def __init__(self, path: str | PathLike[str], /) -> None: ...
    def info(self) -> tuple[str, str, list[str]]: ...
    def entries(self) -> list[Entry]: ...
    def find(self, name: str, /) -> Entry: ...
    def layer(self, name: str, /) -> Matrix: ...
    def expert(self, name: str, index: int, /) -> Matrix: ...
    def bias(self, name: str, /) -> list[float] | None: ...
    def importance(self, name: str, /) -> list[float]: ...
    def warning(self, name: str, /) -> str | None: ...
    def read_tensor(self, name: str, to: View, /) -> None: ...

class Device:
    def __init__(self, name: str, /) -> None: ...

class Gate:
    def __init__(self, rows: int, activation: int, limit: float, sharpness: float) -> None: ...

class Packed:
    experts: int
    n: int
    k: int
    outputs: int
    has_activation: bool
    def descriptor(self) -> bytes: ...
    def expert(self, index: int, /) -> Packed: ...
    def unpack(self, stream: int, /) -> Matrix: ...
    def dequantize(self, to: View, stream: int, /) -> None: ...

def packed_bytes(experts: Sequence[Matrix], device: Device, /) -> int: ...
def pack(experts: Sequence[Matrix], device: Device, blob: Memory, stream: int, gate: Gate | None, /) -> Packed: ...
def attach(device: Device, descriptor: bytes, blob: Memory, /) -> Packed: ...
def matmul(
    x: View,
    x_scales: View | None,
    w: Packed,
    y: View,
    alpha: float,
    beta: float,
    c: View | None,
    bias: View | None,
    stream: int,
    allocator: Allocator,
    batch_invariant: bool,
    threads: int,
    activations: int,
    blob_unchanged: bool,
) -> None: ...
def multiply_routed(
    x: View,
    products: Sequence[Packed],
    biases: Sequence[View | None],
    y: View,
    alpha: float,
    beta: float,
    c: View | None,
    tokens: int,
    choices: int,
    ids: int,
    id_type: int,
    weights: int,
    weights_on_input: bool,
    stream: int,
    allocator: Allocator,
    batch_invariant: bool,
    threads: int,
    activations: int,
    blob_unchanged: bool,
) -> None: ...
def rms_norm(
    device: Device,
    x: View,
    weight: View,
    y: View,
    epsilon: float,
    weight_offset: float,
    residual: View | None,
    sum: View | None,
    stream: int,
) -> None: ...
