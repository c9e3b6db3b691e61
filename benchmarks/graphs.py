"""Times GPU work as replays of CUDA graphs, so that the host's cost of launching does not count."""

import statistics
from collections.abc import Callable, Sequence

import torch

ROUNDS = 7


def microseconds(calls: Sequence[Callable[[], object]], repeats: int) -> list[float]:
    """The median time of each. They take turns, so that all meet the same clocks and the same heat."""
    graphs = [torch.cuda.CUDAGraph() for _ in calls]
    for graph, call in zip(graphs, calls, strict=True):
        call()
        with torch.cuda.graph(graph):
            for _ in range(repeats):
                call()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range((1 + ROUNDS) * len(graphs))]
    for turn, mark in enumerate(marks):
        graphs[turn % len(graphs)].replay()
        mark.record()
    torch.cuda.synchronize()
    times = [float(marks[turn - 1].elapsed_time(marks[turn])) for turn in range(len(graphs), len(marks))]
    return [statistics.median(times[own :: len(graphs)]) * 1000 / repeats for own in range(len(graphs))]
