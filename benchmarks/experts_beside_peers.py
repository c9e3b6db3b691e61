"""Times nybble's whole block of experts beside each installed peer's two products alone, and checks the outputs."""

import argparse
import sys
from collections.abc import Callable, Sequence
from functools import partial

import torch
from expert_peers import FP8_PEERS, PEERS, Product, Stack
from graphs import microseconds
from models import MODELS, Model
from torch import Tensor

import nybble

MAX_ERROR = 1.5e-2
MAX_FP8_ERROR = 9e-2
CHECKED_TOKENS = 8


def activate(sums: Tensor) -> Tensor:
    gate, up = sums.chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up


def exact_block(stacks: list[Stack], x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    gate_up, down = (stack.dense(torch.float32) for stack in stacks)
    tokens = zip(x.float(), ids, weights, strict=True)
    return torch.stack([w @ (down[own] @ activate(gate_up[own] @ row)[..., None])[..., 0] for row, own, w in tokens])


def run_all(calls: Sequence[Callable[[], object]]) -> None:
    for call in calls:
        call()


class Bench:
    def __init__(self, model: Model, without: list[str], fp8: bool) -> None:
        self.model = model
        self.max_error = MAX_FP8_ERROR if fp8 else MAX_ERROR
        shapes = (2 * model.intermediate, model.hidden), (model.hidden, model.intermediate)
        self.stacks = [Stack(model.experts, n, k, model.is_gpt_oss) for n, k in shapes]
        matrices = (stack.matrices() for stack in self.stacks)
        self.block = nybble.torch.Experts(*matrices, device="cuda", activations="fp8" if fp8 else "int16")
        self.peers: dict[str, list[Product]] = {}
        for name, make in (FP8_PEERS if fp8 else PEERS).items():
            if name in without:
                continue
            try:
                self.peers[name] = [make(stack) for stack in self.stacks]
            except ImportError as problem:
                print(f"{name} is left out: {problem}", file=sys.stderr)

    def measure(self, tokens: int, popularity: Tensor) -> list[float]:
        """Calls take several routings in turn, so that the weights come from memory."""
        x = torch.randn(tokens, self.model.hidden, dtype=torch.bfloat16)
        weights = torch.rand(tokens, self.model.choices).softmax(1)
        routings = [
            torch.multinomial(popularity[torch.randperm(len(popularity))].expand(tokens, -1), self.model.choices)
            for _ in range(12 if tokens <= 256 else 2)
        ]
        calls: dict[str, list[Callable[[], Tensor]]] = {}
        calls["nybble"] = [partial(self.block, x, ids, weights) for ids in routings]
        results = {"nybble": calls["nybble"][-1]()}
        for name, (gate_up, down) in self.peers.items():
            calls[name] = []
            for ids in routings:
                first = gate_up(ids, x)
                calls[name] += [first, down(ids, activate(first()))]
            pairs = calls[name][-1]().unflatten(0, weights.shape)[-CHECKED_TOKENS:]
            results[name] = (pairs * weights[-CHECKED_TOKENS:, :, None]).sum(1)

        exact = exact_block(self.stacks, *(array[-CHECKED_TOKENS:] for array in (x, routings[-1], weights)))
        for name, y in results.items():
            if not (error := (y[-CHECKED_TOKENS:] - exact).norm() / exact.norm()) < self.max_error:
                sys.exit(f"{name} is wrong at {tokens} tokens: its error is {error:.2e}")
        return [time / len(routings) for time in microseconds([partial(run_all, own) for own in calls.values()], 1)]


def main() -> None:
    names = [name for name, model in MODELS.items() if model.experts]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", nargs="+", choices=names, default=names)
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 16, 64, 256, 2048, 8192])
    parser.add_argument("--without", nargs="+", default=[], choices=list(PEERS))
    parser.add_argument("--fp8", action="store_true", help="with FP8 activations; only nybble is timed rounding them")
    arguments = parser.parse_args()
    torch.set_default_device("cuda")
    torch.manual_seed(0)
    for name in arguments.model:
        bench = Bench(MODELS[name], arguments.without, arguments.fp8)
        print(f"{name} on an {torch.cuda.get_device_name()}: us with a uniform / skewed routing")
        print(f"{'tokens':>6}", *(f"{kernel:>17}" for kernel in ["nybble", *bench.peers]))
        ranks = torch.arange(1.0, bench.model.experts + 1)
        for tokens in arguments.batch:
            with torch.no_grad():
                times = zip(bench.measure(tokens, ranks**0), bench.measure(tokens, 1 / ranks), strict=True)
            print(f"{tokens:6}", *(f"{uniform:8.1f} /{skewed:7.1f}" for uniform, skewed in times), flush=True)


if __name__ == "__main__":
    main()
