import numpy as np
import pytest
from library import dense_weights, layer_weights
from numpy.testing import assert_array_equal

gguf = pytest.importorskip("gguf")

N, K = 24, 768
LAYERS = ["Q4_0", "Q4_1", "Q4_K", "IQ4_NL", "IQ4_XS", "MXFP4", "NVFP4", "Q5_0", "Q5_1", "Q5_K", "Q6_K", "Q8_0"]
DENSE = ["Q5_0", "Q5_1", "Q5_K", "Q6_K", "Q8_0", "BF16"]


def random_blocks(kind, *shape):
    """Random bytes reach every bit of a block, also of the types that the package cannot quantize to."""
    return np.random.default_rng(1).integers(0, 256, gguf.quant_shape_to_byte_shape(shape, kind), np.uint8)


def write(path, tensors, kind, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    for name, blocks in tensors.items():
        writer.add_tensor(name, blocks, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("name", "read"), [(one, layer_weights) for one in LAYERS] + [(one, dense_weights) for one in DENSE]
)
def test_every_type(tmp_path, name, read):
    kind = gguf.GGMLQuantizationType[name]
    blocks = random_blocks(kind, N, K)
    if name.endswith("FP4"):
        blocks %= 255  # the formats define a scale of 0xff as NaN, which the package does not
    write(tmp_path / "model.gguf", {"layer.weight": blocks}, kind)
    assert_array_equal(read(tmp_path, (N, K)), gguf.dequantize(blocks, kind))


def test_experts_in_a_split_file(tmp_path):
    kind = gguf.GGMLQuantizationType.Q4_0
    blocks = gguf.quantize(np.random.default_rng(1).standard_normal((3, N, K), np.float32), kind)
    write(tmp_path / "model.gguf", {"first.weight": blocks[0], "layer.weight": blocks}, kind, split_max_tensors=1)
    first_part = tmp_path / "model-00001-of-00002.gguf"
    assert_array_equal(layer_weights(first_part, (N, K), expert=2), gguf.dequantize(blocks[2], kind))
