"""ONNX Runtime shows its weights as the product with an identity."""

import numpy as np
import pytest
from library import array_weights
from numpy.testing import assert_allclose, assert_array_equal

onnx = pytest.importorskip("onnx")
runtime = pytest.importorskip("onnxruntime")
quantizer = pytest.importorskip("onnxruntime.quantization.matmul_nbits_quantizer")

N = 24


def quantized_matmul(k, block_size, symmetric, bits=4):
    helper = onnx.helper
    weights = onnx.numpy_helper.from_array(np.random.default_rng(1).standard_normal((k, N), np.float32), "w")
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in "xy")
    graph = helper.make_graph([helper.make_node("MatMul", ["x", "w"], ["y"], "layer")], "model", [x], [y], [weights])
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
    job = quantizer.MatMulNBitsQuantizer(model, bits=bits, block_size=block_size, is_symmetric=symmetric)
    job.process()
    return job.model.model


def inputs_of(model):
    by_name = {tensor.name: tensor for tensor in model.graph.initializer}
    return [by_name[name] for name in model.graph.node[0].input[1:]]


def weights_of(model, k):
    return runtime.InferenceSession(model.SerializeToString()).run(None, {"x": np.eye(k, dtype=np.float32)})[0].T


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(("k", "block_size"), [(256, 128), (160, 32), (100, 16), (2, 32)])
@pytest.mark.parametrize("bits", [4, 8])
def test_integer_zero_points(k, block_size, symmetric, bits):
    model = quantized_matmul(k, block_size, symmetric, bits)
    arrays = dict(zip(["codes", "scales", "zeros"], map(onnx.numpy_helper.to_array, inputs_of(model)), strict=False))
    assert_array_equal(array_weights((N, k), block_size, arrays["codes"][0].size, bits, **arrays), weights_of(model, k))


def test_float_zero_points():
    k = 160
    model = quantized_matmul(k, 32, symmetric=False)
    codes, scales, zeros = inputs_of(model)
    float_zeros = np.random.default_rng(2).uniform(5, 10, (N, k // 32)).astype(np.float32)
    zeros.CopyFrom(onnx.numpy_helper.from_array(float_zeros, zeros.name))
    codes, scales = map(onnx.numpy_helper.to_array, (codes, scales))
    ours = array_weights((N, k), 32, k // 2, codes=codes, scales=scales, float_zeros=float_zeros)
    # The runtime may fuse a multiplication with the addition: three roundings of terms up to 15 times the scale.
    assert_allclose(ours, weights_of(model, k), rtol=0, atol=3 * 2**-24 * 15 * scales.max())
