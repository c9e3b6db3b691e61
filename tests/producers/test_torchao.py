import pytest
import torch
from library import assert_reads_as, layer_weights, writer_of
from safetensors.torch import save_file

N, K = 136, 160


@pytest.fixture
def save_weight(tmp_path):
    support = pytest.importorskip("torchao.prototype.safetensors.safetensors_support")

    def write(weight):
        tensors, metadata = support.flatten_tensor_state_dict({"layer.weight": weight, "norm.weight": torch.ones(4)})
        save_file(tensors, tmp_path / "model.safetensors", metadata)
        assert writer_of(tmp_path) == "torchao"
        return tmp_path

    return write


def test_int4_tensor(save_weight):
    """Its quantizer and its product are in a package for GPUs, so only the way of saving is torchao's own here."""
    from torchao.quantization import Int4Tensor

    codes = torch.randint(-8, 8, (N, K), dtype=torch.int8)
    scales, zeros = (torch.rand(2, K // 32, N) + 0.5).bfloat16()
    weight = Int4Tensor(codes[:, ::2] & 15 | codes[:, 1::2] << 4, scales, zeros, [1, 32], codes.shape)
    expected = codes * scales.float().T.repeat_interleave(32, 1) + zeros.float().T.repeat_interleave(32, 1)
    assert_reads_as(save_weight(weight), expected)


@pytest.mark.parametrize("mapping", ["SYMMETRIC", "ASYMMETRIC"])
@pytest.mark.parametrize("group_size", [32, K])
def test_unpacked_int4(save_weight, mapping, group_size):
    from torchao.quantization import IntxUnpackedToInt8Tensor, MappingType

    weight = IntxUnpackedToInt8Tensor.from_hp(
        torch.randn(N, K), [1, group_size], torch.int4, mapping_type=MappingType[mapping]
    )
    assert_reads_as(save_weight(weight), weight.dequantize())


@pytest.mark.parametrize("tiled", [False, True])
@pytest.mark.parametrize("kind", ["NVFP4", "MXFP4"])
def test_fp4(save_weight, kind, tiled):
    from torchao.prototype.mx_formats.mx_tensor import MXTensor
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor

    values = torch.randn(N, K)
    if kind == "NVFP4":
        weight = NVFP4Tensor.to_nvfp4(values, per_tensor_scale=torch.tensor(0.003), is_swizzled_scales=tiled)
    else:
        weight = MXTensor.to_mx(values, torch.float4_e2m1fn_x2, 32, is_swizzled_scales=tiled)
    assert_reads_as(save_weight(weight), weight.dequantize(torch.float32))


def test_a_model_that_transformers_saves(llama, tmp_path):
    torchao = pytest.importorskip("torchao.quantization")
    import transformers

    llama.save_pretrained(tmp_path / "model")
    recipe = torchao.IntxWeightOnlyConfig(torch.int4, torchao.PerGroup(32))
    config = transformers.TorchAoConfig(recipe)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model", quantization_config=config)
    model.save_pretrained(tmp_path / "4bit", max_shard_size="50kB")
    name = "model.layers.0.mlp.down_proj"
    assert_reads_as(tmp_path / "4bit", model.get_submodule(name).weight.dequantize(), name=name)


def test_tiles_for_one_kind_of_device_are_named(save_weight):
    from torchao.quantization import Int4TilePackedTo4dTensor

    codes, scales = torch.zeros(1, 8, 32, 4, dtype=torch.int32), torch.zeros(8, 8, 2, dtype=torch.bfloat16)
    path = save_weight(Int4TilePackedTo4dTensor(codes, scales, [1, 128], torch.Size([8, 1024])))
    with pytest.raises(RuntimeError, match="Int4TilePackedTo4dTensor"):
        layer_weights(path, (8, 1024))
