"""Times PyTorch's bf16 grouped matmul on the blocks of experts that `nybble bench --model` times. Needs a Hopper GPU.

python benchmarks/torch_experts.py [TOKENS...]
"""

import sys

import torch
from graphs import microseconds
from models import MODELS


def time_block(gate_up: torch.Tensor, down: torch.Tensor, ids: torch.Tensor) -> list[float]:
    """The two products alone, on rows that are already sorted; and the block, with SiLU and no bias."""
    (tokens, choices), (experts, hidden, _) = ids.shape, gate_up.shape
    x = torch.randn(tokens, hidden, dtype=torch.bfloat16)
    weights = torch.rand(tokens, choices, 1, dtype=torch.bfloat16)
    order = ids.flatten().argsort()
    sources, places = order // choices, order.argsort()
    ends = ids.flatten().bincount(minlength=experts).cumsum(0).int()

    def multiply(rows: torch.Tensor, stack: torch.Tensor) -> torch.Tensor:
        return torch._grouped_mm(rows, stack, offs=ends)

    def activate(sums: torch.Tensor) -> torch.Tensor:
        gate, up = sums.chunk(2, dim=1)
        return torch.nn.functional.silu(gate) * up

    def block() -> torch.Tensor:
        pairs = multiply(activate(multiply(x[sources], gate_up)), down)
        return (pairs[places].view(tokens, choices, hidden) * weights).sum(1)

    rows = x[sources]
    between = activate(multiply(rows, gate_up))
    return microseconds([lambda: (multiply(rows, gate_up), multiply(between, down))], 12) + microseconds([block], 12)


def main() -> None:
    torch.set_default_device("cuda")
    torch.manual_seed(0)
    print(f"{'model':14} {'tokens':>6} {'routing':8} {'products/us':>11} {'block/us':>9}")
    for name, (hidden, _, _, intermediate, experts, choices) in MODELS.items():
        if not experts:
            continue
        gate_up = (0.02 * torch.randn(experts, 2 * intermediate, hidden, dtype=torch.bfloat16)).mT
        down = (0.02 * torch.randn(experts, hidden, intermediate, dtype=torch.bfloat16)).mT
        for tokens in map(int, sys.argv[1:] or ["2048"]):
            for routing, popularity in (("uniform", torch.ones(experts)), ("skewed", 1 / torch.arange(1, experts + 1))):
                ids = torch.multinomial(popularity[torch.randperm(experts)].expand(tokens, -1), choices)
                products, block = time_block(gate_up, down, ids)
                print(f"{name:14} {tokens:6} {routing:8} {products:11.0f} {block:9.0f}")


if __name__ == "__main__":
    main()
