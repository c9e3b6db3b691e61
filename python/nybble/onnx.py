"""The 4- and 8-bit MatMulNBits layers of an ONNX model. Needs the `onnx` package."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from nybble._matrix import Arrays, QuantizedMatrix

__all__ = ["Checkpoint"]

_WEIGHTS, _SCALES, _ZERO_POINTS, _GROUP_INDEX, _BIAS = range(1, 6)


def _graphs(graph: onnx.GraphProto) -> list[onnx.GraphProto]:
    inner = [attribute.g for node in graph.node for attribute in node.attribute if attribute.HasField("g")]
    return [graph, *(each for one in inner for each in _graphs(one))]


def _bits_if_bfloat16(array: NDArray[Any]) -> NDArray[Any]:
    return array.view(np.uint16) if array.dtype.name == "bfloat16" else array


class Checkpoint:
    """A layer has its node's name, or else that of the node's output. External data is read when it is asked for."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        path = Path(path).expanduser()
        self._folder = str(path.parent)
        graphs = _graphs(onnx.load(path, load_external_data=False).graph)
        nodes = [node for graph in graphs for node in graph.node]
        self._nodes = {node.name or node.output[0]: node for node in nodes if node.op_type == "MatMulNBits"}
        self._tensors = {tensor.name: tensor for graph in graphs for tensor in graph.initializer}
        self._tensors |= {node.output[0]: node.attribute[0].t for node in nodes if node.op_type == "Constant"}

    def names(self) -> list[str]:
        return list(self._nodes)

    def layer(self, name: str) -> QuantizedMatrix:
        settings = {attribute.name: attribute.i for attribute in self._node(name).attribute}
        if (bits := settings.get("bits", 4)) not in (4, 8):
            raise NotImplementedError(f"layer {name!r} has {bits} bits; nybble runs 4 and 8")
        if settings.get("weight_prepacked", 0) != 0:
            raise NotImplementedError(f"layer {name!r} is already in a kernel's private layout")
        codes, scales, zeros = (self._input(name, position) for position in (_WEIGHTS, _SCALES, _ZERO_POINTS))
        if codes is None or scales is None or not {"N", "K", "block_size"} <= settings.keys():
            raise ValueError(f"layer {name!r} lacks its weights, scales, N, K or block_size")
        n, k = settings["N"], settings["K"]
        points: dict[str, Any] = {}
        try:
            if zeros is not None:
                points["zeros" if zeros.dtype == np.uint8 else "float_zeros"] = _bits_if_bfloat16(zeros).reshape(n, -1)
            # Rows are padded to whole blocks, and so may the group index be.
            if (group_index := self._input(name, _GROUP_INDEX)) is not None:
                points["group_index"] = group_index[:k]
            codes, scales = codes.reshape(n, -1)[:, : (k * bits + 7) // 8], _bits_if_bfloat16(scales).reshape(n, -1)
            return QuantizedMatrix(
                Arrays(k, codes, scales, group_size=settings["block_size"], code_bits=bits, **points)
            )
        except ValueError as error:
            raise ValueError(f"layer {name!r}: {error}") from None

    def bias(self, name: str) -> NDArray[np.float32] | None:
        bias = self._input(name, _BIAS)
        return None if bias is None else bias.astype(np.float32)

    def _node(self, name: str) -> onnx.NodeProto:
        if name not in self._nodes:
            raise LookupError(f"there is no MatMulNBits layer called {name!r}")
        node: onnx.NodeProto = self._nodes[name]
        return node

    def _input(self, name: str, position: int) -> NDArray[Any] | None:
        inputs = self._node(name).input
        if position >= len(inputs) or not inputs[position]:
            return None
        if inputs[position] not in self._tensors:
            raise NotImplementedError(f"layer {name!r} takes {inputs[position]!r}, which is computed and not stored")
        return onnx.numpy_helper.to_array(self._tensors[inputs[position]], self._folder)
