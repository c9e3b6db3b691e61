import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import nybble

N, K, BLOCK = 6, 72, 32


def write_model(path, arrays, external=False, bits=4):
    inputs = [name if name in arrays else "" for name in ("B", "scales", "zeros", "g_idx", "bias")]
    node = helper.make_node(
        "MatMulNBits", ["x", *inputs], ["y"], "proj", domain="com.microsoft", N=N, K=K, bits=bits, block_size=BLOCK
    )
    graph = helper.make_graph(
        [node], "model", [], [], [numpy_helper.from_array(array, name) for name, array in arrays.items()]
    )
    onnx.save(helper.make_model(graph), path, save_as_external_data=external, size_threshold=0)
    return nybble.onnx.Checkpoint(path)


@pytest.mark.parametrize("zeros", [None, "packed", "float"])
@pytest.mark.parametrize("external", [False, True])
def test_reads_matmulnbits(tmp_path, zeros, external):
    random = np.random.default_rng(0)
    codes = random.integers(0, 16, (N, 3, BLOCK), np.uint8)
    scales = (random.integers(1, 9, (N, 3)) / 8).astype(np.float32)
    points = random.integers(0, 16, (N, 4), np.uint8) if zeros else np.full((N, 4), 8, np.uint8)
    arrays = {
        "B": codes[..., ::2] | codes[..., 1::2] << 4,
        "scales": scales.ravel(),
        "bias": np.arange(N, dtype=np.float32),
    }
    if zeros:
        arrays["zeros"] = (
            (points[:, ::2] | points[:, 1::2] << 4).ravel() if zeros == "packed" else points[:, :3].astype(np.float32)
        )
    model = write_model(tmp_path / "model.onnx", arrays, external)
    wanted = (scales[..., None] * (codes.astype(np.float32) - points[:, :3, None])).reshape(N, -1)[:, :K]
    assert model.names() == ["proj"]
    assert np.array_equal(model.layer("proj").dequantize(), wanted)
    assert model.bias("proj").tolist() == list(range(N))


def test_refusals_name_the_layer(tmp_path):
    arrays = {"B": np.zeros((N, 1, 16), np.uint8), "scales": np.ones(N * 3, np.float32)}
    with pytest.raises(NotImplementedError, match="'proj' has 2 bits"):
        write_model(tmp_path / "narrow.onnx", arrays, bits=2).layer("proj")
    with pytest.raises(ValueError, match="layer 'proj': codes is"):
        write_model(tmp_path / "short.onnx", arrays).layer("proj")


def test_reads_8_bits(tmp_path):
    random, groups = np.random.default_rng(0), -(-K // BLOCK)
    codes, zeros = (random.integers(0, 256, shape, np.uint8) for shape in ((N, groups, BLOCK), (N, groups)))
    scales = random.random((N, groups), np.float32)
    layer = write_model(tmp_path / "wide.onnx", {"B": codes, "scales": scales, "zeros": zeros}, bits=8).layer("proj")
    weights = scales[..., None] * (codes.astype(np.float32) - zeros[..., None])
    assert np.array_equal(layer.dequantize(), weights.reshape(N, -1)[:, :K])
