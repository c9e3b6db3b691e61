import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from library import assert_reads_as, layer_weights, writer_of
from numpy.testing import assert_array_equal
from safetensors.torch import save_file

N, K = 64, 384


def on_levels(group_index, symmetric):
    """A Linear whose weights are exactly quantized, with its scales and zero points. Some of those are 0."""
    groups = int(group_index.max()) + 1
    scales = (torch.rand(N, groups) + 0.5).half().float()
    zeros = torch.full((N, groups), 8.0) if symmetric else torch.randint(16, (N, groups)).float()
    linear = torch.nn.Linear(K, N, bias=False)
    linear.weight.data = scales[:, group_index] * (torch.randint(16, (N, K)) - zeros[:, group_index])
    return linear, scales, zeros


@pytest.mark.parametrize("version", ["gptq", "gptq_v2", "gptq_p"])
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(("group_size", "act_order"), [(32, False), (128, True), (-1, False)])
def test_gptqmodel(save, version, symmetric, group_size, act_order):
    package = pytest.importorskip("gptqmodel")
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    index = (torch.randperm(K) if act_order else torch.arange(K)) // (K if group_size == -1 else group_size)
    layer = TorchLinear(4, group_size, symmetric, act_order, K, N)
    layer.pack_original(*on_levels(index, symmetric), index.int())
    layer.post_init()
    expected = package.nn_modules.qlinear.PackableQuantLinear.dequantize_weight(layer).T
    if version == "gptq":
        convert_gptq_v2_to_v1_format_module(layer, SimpleNamespace(bits=4, pack_dtype=torch.int32))
    settings = {"sym": symmetric, "format": version, "group_size": group_size, "desc_act": act_order}
    config = package.QuantizeConfig(**settings, meta={"quantizer": [f"gptqmodel:{package.__version__}"]}).to_dict()
    tensors = {part: getattr(layer, part) for part in ["qweight", "qzeros", "scales", "g_idx"]}
    path = save(tensors, {"quantization_config": config})
    assert writer_of(path) == "GPTQModel"
    assert_reads_as(path, expected)


def test_rotation_of_gptqmodel_is_refused(save):
    config = pytest.importorskip("gptqmodel").QuantizeConfig(rotation="hadamard").to_dict()
    with pytest.raises(RuntimeError, match="rotation is 'hadamard'"):
        layer_weights(save({"qweight": torch.zeros(1, 8, dtype=torch.int32)}, {"quantization_config": config}), (8, 8))


@pytest.mark.parametrize("symmetric", [True, False])
def test_awq_of_gptqmodel(save, symmetric):
    config = pytest.importorskip("gptqmodel").QuantizeConfig(method="awq", format="gemm", sym=symmetric).to_dict()
    awq = pytest.importorskip("gptqmodel.nn_modules.qlinear.torch_awq")
    layer = awq.AwqTorchLinear(4, 128, False, False, K, N)
    layer.pack(*on_levels(torch.arange(K) // 128, symmetric))
    expected = awq.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, 4, 128).T
    assert_reads_as(save(layer.state_dict(), {"quantization_config": config}), expected)


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(
    ("arguments", "scale_shape"),
    [
        ({"strategy": "group", "group_size": 32}, (N, K // 32)),
        ({"strategy": "channel"}, (N, 1)),
        ({"strategy": "tensor"}, (1,)),
        ({"strategy": "block", "block_structure": [16, 128]}, (N // 16, K // 128)),
    ],
)
def test_compressed_tensors_integers(save, symmetric, arguments, scale_shape):
    package = pytest.importorskip("compressed_tensors")
    weights = {"num_bits": 4, "symmetric": symmetric, **arguments}
    scheme = package.quantization.QuantizationScheme(targets=["Linear"], weights=weights)
    zeros = torch.zeros(scale_shape) if symmetric else torch.randint(-8, 8, scale_shape)
    state = {"weight": 4 * torch.randn(N, K), "weight_scale": torch.rand(scale_shape) + 0.5}
    tensors = package.PackedQuantizationCompressor.compress(state | {"weight_zero_point": zeros.to(torch.int8)}, scheme)
    settings = package.quantization.QuantizationConfig(config_groups={"group_0": scheme}, format="pack-quantized")
    config = {"quantization_config": settings.model_dump(mode="json")}
    assert_reads_as(save(tensors, config), package.PackedQuantizationCompressor.decompress(tensors, scheme)["weight"])


@pytest.mark.parametrize("kind", ["NVFP4", "MXFP4"])
def test_compressed_tensors_fp4(save, kind):
    package = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = package.quantization.preset_name_to_scheme(f"{kind}A16", ["Linear"])
    weight = torch.randn(N, K)
    groups = weight.view(N, -1, scheme.weights.group_size)
    global_scale = generate_gparam(weight.min(), weight.max()) if kind == "NVFP4" else None
    scale, _ = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights, global_scale)
    compressor = getattr(package, f"{kind}PackedCompressor")
    state = {"weight": weight, "weight_scale": scale, "weight_global_scale": global_scale}
    tensors = compressor.compress(state, scheme)
    assert_reads_as(save(tensors), compressor.decompress(tensors, scheme)["weight"])


def test_modelopt_nvfp4(save):
    nvfp4 = pytest.importorskip("modelopt.torch.quantization.qtensor.nvfp4_tensor")
    tensor, scale, scale_2 = nvfp4.NVFP4QTensor.quantize(torch.randn(N, K), 16)
    path = save({"weight": tensor._quantized_data, "weight_scale": scale, "weight_scale_2": scale_2})
    assert_reads_as(path, tensor.dequantize(scale=scale, double_scale=scale_2, block_sizes={-1: 16}))


def test_modelopt_mxfp4(save):
    mxfp4 = pytest.importorskip("modelopt.torch.quantization.qtensor.mxfp4_tensor")
    from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format

    tensor, scale = mxfp4.MXFP4QTensor.quantize(torch.randn(N, K), 32)
    settings = {"quant_algo": "MXFP4", "group_size": 32, "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
    config = convert_hf_quant_config_format({"producer": {"name": "modelopt"}, "quantization": settings})
    path = save({"weight": tensor._quantized_data, "weight_scale": scale.view(N, -1)}, {"quantization_config": config})
    assert writer_of(path) == "ModelOpt"
    assert_reads_as(path, tensor.dequantize(scale=scale, block_sizes={-1: 32}))


@pytest.mark.parametrize("shape", [(256, 128), (200, 400), (37, 70)])
def test_comfy_kitchen(save, shape):
    layout = pytest.importorskip("comfy_kitchen.tensor").TensorCoreNVFP4Layout
    codes, parameters = layout.quantize(torch.randn(shape))
    tensors = {f"weight{ending}": tensor for ending, tensor in layout.state_dict_tensors(codes, parameters).items()}
    padded = layout.dequantize(codes, parameters)
    for more, expected in (({}, padded), ({"orig_shape": shape}, padded[: shape[0], : shape[1]])):
        marker = torch.tensor(list(json.dumps({"format": "nvfp4"} | more).encode()), dtype=torch.uint8)
        assert_reads_as(save(tensors | {"comfy_quant": marker}), expected)


@pytest.mark.parametrize(
    ("name", "arguments", "writer"),
    [
        ("GPTQConfig", {"bits": 4, "dataset": "c4", "model_seqlen": 512, "max_input_length": 64}, "GPTQ"),
        ("AwqConfig", {"modules_to_not_convert": ["gate"]}, "AWQ"),
        ("AutoRoundConfig", {}, "AutoRound"),
        ("BitsAndBytesConfig", {"load_in_4bit": True, "llm_int8_skip_modules": ["gate"]}, "bitsandbytes"),
        ("CompressedTensorsConfig", {"config_groups": {"W4A16": ["Linear"]}}, "compressed-tensors"),
        ("Mxfp4Config", {"modules_to_not_convert": ["gate"]}, "gpt-oss"),
        ("FineGrainedFP8Config", {}, "FP8"),
    ],
)
def test_configs_of_transformers_have_only_known_keys(save, name, arguments, writer):
    config = getattr(pytest.importorskip("transformers"), name)(**arguments)
    assert writer_of(save({}, {"quantization_config": config.to_dict()})) == writer


def test_gpt_oss_of_transformers(tmp_path):
    mxfp4 = pytest.importorskip("transformers.integrations.mxfp4")
    blocks = torch.randint(256, (3, N, K // 32, 16), dtype=torch.uint8)
    scales = torch.randint(90, 150, (3, N, K // 32), dtype=torch.uint8)
    save_file({"layer_blocks": blocks, "layer_scales": scales}, tmp_path / "model.safetensors")
    assert_reads_as(tmp_path, mxfp4.convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)[2].T, expert=2)


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("block_size", [64, 256])
def test_bitsandbytes(save, kind, nested, block_size):
    functional = pytest.importorskip("bitsandbytes.functional")
    options = {"blocksize": block_size, "compress_statistics": nested, "quant_type": kind}
    codes, state = functional.quantize_4bit(torch.randn(N, K), **options)
    tensors = {f"weight.{part}": tensor for part, tensor in state.as_dict(packed=True).items()}
    assert_reads_as(save(tensors | {"weight": codes}), functional.dequantize_4bit(codes, state))


@pytest.mark.parametrize(("mode", "group_size"), [("affine", 32), ("affine", 128), ("mxfp4", 32), ("nvfp4", 16)])
def test_mlx(save, mode, group_size):
    mx = pytest.importorskip("mlx.core")
    options = {"group_size": group_size, "bits": 4, "mode": mode}
    arrays = mx.quantize(mx.array(torch.randn(N, K).numpy()), **options)
    path = save({}, {"quantization": options})
    named = dict(zip(["layer.weight", "layer.scales", "layer.biases"], arrays, strict=False))
    mx.save_safetensors(str(path / "model.safetensors"), named)
    assert_array_equal(layer_weights(path, (N, K)), np.array(mx.dequantize(*arrays, dtype=mx.float32, **options)))


def test_mlx_global_scale(save):
    mx = pytest.importorskip("mlx.core")
    weight = mx.array(torch.randn(N, K).numpy())
    options = {"mode": "nvfp4", "global_scale": mx.abs(weight).max()}
    codes, scales = mx.quantize(weight, **options)
    path = save({})
    named = {"layer.weight": codes, "layer.scales": scales, "layer.global_scale": options["global_scale"]}
    mx.save_safetensors(str(path / "model.safetensors"), named)
    assert_array_equal(layer_weights(path, (N, K)), np.array(mx.dequantize(codes, scales, dtype=mx.float32, **options)))
