"""Times a layer of a model on nybble and on each installed peer, checks the outputs, and draws a chart."""

import argparse
import itertools
import math
import sys
from functools import partial
from pathlib import Path

import torch
from graphs import microseconds
from models import MODELS
from peers import FP8_KERNELS, GROUP, KERNELS, Product, Weights
from torch import Tensor

# Enough copies of the layer that its 4-bit weights come from memory.
ROTATED_WEIGHTS = 1200 * 10**6
MAX_ERROR = 1e-2
MAX_FP8_ERROR = 4.5e-2

Times = dict[str, dict[int, float]]


def build(names: list[str], weights: list[Weights], layers: int, fp8: bool) -> dict[str, list[Product]]:
    built = {}
    for name in names:
        try:
            built[name] = [(FP8_KERNELS if fp8 else KERNELS)[name](w) for _ in range(layers) for w in weights]
        except (ImportError, RuntimeError) as problem:
            print(f"{name} is left out: {problem}", file=sys.stderr)
    return built


def run_layers(products: list[Product], inputs: list[Tensor]) -> list[Tensor]:
    return [product(x) for product, x in zip(products, itertools.cycle(inputs))][: len(inputs)]


def measure(names: list[str], shapes: list[tuple[int, int]], batches: list[int], fp8: bool) -> Times:
    weights = [Weights(n, k) for n, k in shapes]
    layers = math.ceil(ROTATED_WEIGHTS / sum(n * k for n, k in shapes))
    kernels = build(names, weights, layers, fp8)
    times: Times = {name: {} for name in kernels}
    print(f"{torch.cuda.get_device_name()}: us for {shapes}, and the error against float32")
    print(f"{'M':>5}", *(f"{name:>17}" for name in kernels))
    for m in batches:
        inputs = [torch.randn(m, w.k, dtype=torch.bfloat16, device="cuda") for w in weights]
        exact = [x.float() @ w.dense(torch.float32).T for x, w in zip(inputs, weights, strict=True)]
        calls = [partial(run_layers, products, inputs) for products in kernels.values()]
        errors = [
            torch.stack([(y - e).norm() / e.norm() for y, e in zip(call(), exact, strict=True)]).max() for call in calls
        ]
        for name, error, time in zip(kernels, errors, microseconds(calls, 2 if m <= 256 else 1), strict=True):
            if not error < (MAX_FP8_ERROR if fp8 else MAX_ERROR):
                sys.exit(f"{name} is wrong at M = {m}: its error is {error:.2e}")
            times[name][m] = time / layers
        print(
            f"{m:5}",
            *(f"{times[name][m]:9.1f} {error:7.1e}" for name, error in zip(kernels, errors, strict=True)),
            flush=True,
        )
    return times


def draw(times: Times, title: str, path: Path) -> None:
    import matplotlib.pyplot as plot

    plot.rcParams["svg.fonttype"] = "none"
    figure, axes = plot.subplots(figsize=(7, 3.8), layout="constrained")
    dense = times["cuBLAS"]
    for name, own in times.items():
        speeds = [dense[m] / time for m, time in own.items()]
        if name == "cuBLAS":
            axes.plot(list(own), speeds, "--", color="gray", linewidth=1, label="cuBLAS, bf16 weights")
        else:
            axes.plot(list(own), speeds, "o-", markersize=3, linewidth=2.5 if name == "nybble" else 1.2, label=name)
    axes.set_xscale("log", base=2)
    axes.set_xticks(list(dense), [str(m) for m in dense])
    axes.set(xlabel="rows of x", ylabel="speed over cuBLAS", title=title, ylim=(0, None))
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=[name for name in MODELS if not MODELS[name].experts], default="llama-8b")
    parser.add_argument("--shards", type=int, choices=[1, 2, 4, 8], default=1, help="of tensor parallelism")
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048])
    parser.add_argument("--without", nargs="+", default=[], choices=list(KERNELS)[2:])
    parser.add_argument("--fp8", action="store_true", help="let nybble and Humming round x to FP8, within their times")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw")
    arguments = parser.parse_args()
    shapes = MODELS[arguments.model].layer_shapes(arguments.shards)
    if any(k % GROUP != 0 for _, k in shapes):
        parser.error(f"these shards cut through groups of {GROUP}, which the peers cannot take")
    torch.manual_seed(0)
    with torch.no_grad():
        names = [name for name in (FP8_KERNELS if arguments.fp8 else KERNELS) if name not in arguments.without]
        times = measure(names, shapes, arguments.batch, arguments.fp8)
    if arguments.chart:
        draw(times, f"One layer of {arguments.model} on an {torch.cuda.get_device_name()}", arguments.chart)


if __name__ == "__main__":
    main()
