"""The compiler's pass for norms, on graphs as vLLM's models trace them."""

import pytest
import torch
from support import error
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.proxy_tensor import make_fx

from nybble import quantize
from nybble._vllm.norms import NormPass
from nybble.torch import Linear

pytestmark = pytest.mark.usefixtures("worker")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDTH = 256


def norm(x, weight):
    return torch.ops.vllm_ir.rms_norm(x, weight, 1e-5)


def add_norm(x, residual, weight):
    return torch.ops.vllm_ir.fused_add_rms_norm(x, residual, weight, 1e-5)


def as_in_transformers(y, residual, weight):
    total = residual[None] + y.view(1, -1, WIDTH)
    return 2 * total, norm(total, weight)


def as_in_gemma(y, residual, weight):
    return add_norm(norm(y, weight.float() + 1), residual, weight.float() + 1)


# What follows a product, and the operations of nybble's that it becomes.
CASES = {
    "with_a_residual": (add_norm, ["add_rms_norm"]),
    "as_in_transformers": (as_in_transformers, ["add_rms_norm"]),
    "as_in_gemma": (as_in_gemma, ["rms_norm", "add_rms_norm"]),
    "after_arithmetic": (lambda y, residual, weight: add_norm(y / 2, residual, weight), []),
    "after_a_bias": (lambda y, _, weight: [norm(y + weight, weight)], []),
    "of_heads": (lambda y, _, weight: [norm(y[:, :128].view(-1, 2, 64), weight[:64])], []),
    "without_a_weight": (lambda y, *_: [norm(y, None)], []),
}


def traced(case):
    """The graph before and after the pass, and their inputs."""
    layer = Linear(quantize(torch.randn(WIDTH, WIDTH) / 16), device=DEVICE)

    def run(x, blob, residual, weight):
        y = torch.ops.nybble.linear(x, blob, layer._descriptor, WIDTH, None, "", False, "int16")
        return CASES[case][0](y, residual, weight)

    x, residual = torch.randn(2, 5, WIDTH, device=DEVICE).bfloat16()
    inputs = x.clone(), layer.weight, residual.clone(), torch.randn(WIDTH, device=DEVICE).bfloat16()
    before, after = (make_fx(run, select_decomp_table(), "fake")(*inputs) for _ in range(2))
    NormPass()(after.graph)
    after.graph.lint()
    after.recompile()
    return before, after, inputs


@pytest.mark.parametrize("case", CASES)
def test_takes_the_norms_that_follow_a_kernel(case):
    _, after, _ = traced(case)
    own = [str(node.target).split(".")[1] for node in after.graph.nodes if str(node.target).startswith("nybble.")]
    assert own == ["linear", *CASES[case][1]]


@pytest.mark.skipif(DEVICE != "cuda", reason="nybble's norm is for CUDA")
@pytest.mark.parametrize("case", [case for case, (_, own) in CASES.items() if own])
def test_changes_no_more_than_roundings(case):
    before, after, inputs = traced(case)
    for got, wanted in zip(after(*inputs), before(*inputs), strict=True):
        assert error(got, wanted) < 5e-3
