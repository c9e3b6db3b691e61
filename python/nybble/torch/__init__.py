"""PyTorch modules whose weights have 4 bits."""

from nybble.torch._experts import Experts
from nybble.torch._linear import Linear
from nybble.torch._parallel import ColumnParallelLinear, RowParallelLinear

__all__ = ["ColumnParallelLinear", "Experts", "Linear", "RowParallelLinear"]
