"""A pass of vLLM's compiler that gives nybble the norms between products, so that those stay overlapped.

It runs after vLLM's own fusions, and takes only norms whose input comes straight from another kernel. Any other is
better left to the compiler, which joins it with the arithmetic before it.
"""

from __future__ import annotations

import inspect
import operator
import sys
from typing import Any

import torch
from torch import Tensor, fx
from vllm.compilation.passes.inductor_pass import InductorPass
from vllm.platforms import current_platform

from nybble._norm import rms_norm
from nybble.torch._operators import library

_VIEWS = ("aten.reshape.default", "aten.view.default", "aten.unsqueeze.default")


def _norm(x: Tensor, weight: Tensor, epsilon: float, weight_offset: float) -> Tensor:
    return rms_norm(x, weight, epsilon, weight_offset=weight_offset)


def _add_norm(
    x: Tensor, residual: Tensor, weight: Tensor, epsilon: float, weight_offset: float
) -> tuple[Tensor, Tensor]:
    total = x.new_empty(x.shape)
    return rms_norm(x, weight, epsilon, weight_offset=weight_offset, residual=residual, sum_out=total), total


_SCALING = "Tensor weight, float epsilon, float weight_offset"
library.define(f"rms_norm(Tensor x, {_SCALING}) -> Tensor")
library.define(f"add_rms_norm(Tensor x, Tensor residual, {_SCALING}) -> (Tensor, Tensor)")
library.impl("rms_norm", _norm, "CUDA")
library.impl("add_rms_norm", _add_norm, "CUDA")
torch.library.register_fake("nybble::rms_norm", lambda x, *_: x.new_empty(x.shape), lib=library)
torch.library.register_fake(
    "nybble::add_rms_norm", lambda x, *_: (x.new_empty(x.shape), x.new_empty(x.shape)), lib=library
)


def _is(node: Any, *targets: str) -> bool:
    return isinstance(node, fx.Node) and node.op == "call_function" and str(node.target) in targets


def _comes_from_a_kernel(node: Any) -> bool:
    """And not from one of torch's own operations."""
    while _is(node, *_VIEWS) or node.target is operator.getitem:
        node = node.args[0]
    return getattr(node.target, "namespace", "aten") not in ("aten", "prims")


def _are_alike(*nodes: Any) -> bool:
    values: list[Any] = [getattr(node, "meta", {}).get("val") for node in nodes]
    return all(isinstance(one, Tensor) for one in values) and len({(str(one.shape), one.dtype) for one in values}) == 1


def _weight_and_offset(weight: Any) -> tuple[Any, float]:
    """Gemma's is weight.float() + 1."""
    if _is(weight, "aten.add.Tensor") and _is(weight.args[0], "prims.convert_element_type.default"):
        widened, offset = weight.args
        if isinstance(offset, (int, float)) and not weight.kwargs and widened.args[1] == torch.float32:
            return widened.args[0], float(offset)
    return weight, 0.0


def _call(graph: fx.Graph, target: Any, *arguments: Any) -> fx.Node:
    node = graph.call_function(target, arguments)
    values: Any = fx.map_arg(arguments, lambda one: one.meta["val"])
    with torch._guards.detect_fake_mode(values):  # type: ignore[union-attr]
        node.meta["val"] = target(*values)
    return node


def _replace(graph: fx.Graph, norm: Any) -> None:
    adds = _is(norm, "vllm_ir.fused_add_rms_norm.default")
    inputs, (weight, epsilon, *variance_size) = norm.args[: 1 + adds], norm.args[1 + adds :]
    if weight is None or any(variance_size) or norm.kwargs:
        return
    weight, offset = _weight_and_offset(weight)
    # Models that come from transformers add the residual by themselves.
    total = inputs[0]
    if not adds and _is(total, "aten.add.Tensor") and not total.kwargs and _are_alike(total, *total.args):
        inputs = total.args
    # Of two inputs, the residual is the earlier.
    if weight.op != "placeholder" or not _comes_from_a_kernel(max(inputs)) or not _are_alike(*inputs):
        return

    operation = torch.ops.nybble.add_rms_norm if len(inputs) == 2 else torch.ops.nybble.rms_norm
    folds_add = len(inputs) == 2 and not adds
    with graph.inserting_before(total if folds_add else norm):
        own = _call(graph, operation.default, *inputs, weight, epsilon, offset)
        if folds_add:
            own, own_total = (_call(graph, operator.getitem, own, index) for index in range(2))
            total.replace_all_uses_with(own_total)
    norm.replace_all_uses_with(own)
    graph.erase_node(norm)


class NormPass(InductorPass):  # type: ignore[misc]
    def __call__(self, graph: fx.Graph) -> None:
        if any(_is(node, "nybble.linear.default") for node in graph.nodes):
            for node in list(graph.nodes):
                if _is(node, "vllm_ir.rms_norm.default", "vllm_ir.fused_add_rms_norm.default"):
                    _replace(graph, node)

    def uuid(self) -> str:
        return self.hash_source(inspect.getsource(sys.modules[__name__]))  # type: ignore[no-any-return]


def add_pass(config: Any) -> None:
    """Where launches overlap. vLLM has a place for one such pass, and a user's own keeps it."""
    passes = config.compilation_config.inductor_compile_config
    if (
        current_platform.pass_key not in passes
        and current_platform.is_cuda()
        and current_platform.has_device_capability(90)
    ):
        passes[current_platform.pass_key] = NormPass()
