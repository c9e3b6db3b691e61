"""Layers of more than 4 bits."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from library import assert_reads_as, layer_weights, writer_of
from numpy.testing import assert_array_equal

N, K = 256, 384


@pytest.mark.parametrize("version", ["gptq", "gptq_v2", "gptq_p"])
@pytest.mark.parametrize("symmetric", [True, False])
def test_gptqmodel(save, version, symmetric):
    package = pytest.importorskip("gptqmodel")
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    index, scales = torch.randperm(K) // 128, (torch.rand(N, 3) + 0.5).half().float()
    zeros = torch.full((N, 3), 128.0) if symmetric else torch.randint(256, (N, 3)).float()
    linear = torch.nn.Linear(K, N, bias=False)
    linear.weight.data = scales[:, index] * (torch.randint(256, (N, K)) - zeros[:, index])
    layer = TorchLinear(8, 128, symmetric, True, K, N, format=package.quantization.FORMAT(version))
    layer.pack_original(linear, scales, zeros, index.int())
    if version == "gptq":
        convert_gptq_v2_to_v1_format_module(layer, SimpleNamespace(bits=8, pack_dtype=torch.int32))
    settings = {"bits": 8, "sym": symmetric, "format": version, "desc_act": True}
    config = package.QuantizeConfig(**settings, meta={"quantizer": [f"gptqmodel:{package.__version__}"]}).to_dict()
    tensors = {part: getattr(layer, part) for part in ["qweight", "qzeros", "scales", "g_idx"]}
    assert_reads_as(save(tensors, {"quantization_config": config}), linear.weight.data)


@pytest.mark.parametrize(
    ("kind", "layout", "symmetric"),
    [("int", layout, symmetric) for layout in ("pack-quantized", "int-quantized") for symmetric in (True, False)]
    + [("float", "float-quantized", True)],
)
@pytest.mark.parametrize(
    ("arguments", "scale_shape"),
    [
        ({"strategy": "group", "group_size": 128}, (N, 3)),
        ({"strategy": "channel"}, (N, 1)),
        ({"strategy": "tensor"}, (1,)),
        ({"strategy": "block", "block_structure": [128, 128]}, (2, 3)),
    ],
)
def test_compressed_tensors(save, kind, layout, symmetric, arguments, scale_shape):
    package = pytest.importorskip("compressed_tensors")
    weights = {"num_bits": 8, "type": kind, "symmetric": symmetric, **arguments}
    scheme = package.quantization.QuantizationScheme(targets=["Linear"], weights=weights)
    state = {"weight": 50 * torch.randn(N, K), "weight_scale": torch.rand(scale_shape) + 0.5}
    state |= {} if symmetric else {"weight_zero_point": torch.randint(-128, 128, scale_shape, dtype=torch.int8)}
    compressor = package.BaseCompressor.get_value_from_registry(layout)
    tensors = compressor.compress(state, scheme)
    settings = package.quantization.QuantizationConfig(config_groups={"group_0": scheme}, format=layout)
    path = save(tensors, {"quantization_config": settings.model_dump(mode="json")})
    assert_reads_as(path, compressor.decompress(tensors, scheme)["weight"])


def test_compressed_tensors_mxfp8(save):
    package = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme, weight = package.quantization.preset_name_to_scheme("MXFP8", ["Linear"]), torch.randn(N, K)
    scale, _ = calculate_qparams(weight.view(N, -1, 32).amin(-1), weight.view(N, -1, 32).amax(-1), scheme.weights)
    compressor = package.BaseCompressor.get_value_from_registry("mxfp8-quantized")
    tensors = compressor.compress({"weight": weight, "weight_scale": scale}, scheme)
    assert_reads_as(save(tensors), compressor.decompress(tensors, scheme)["weight"])


@pytest.mark.parametrize("arguments", [{}, {"axis": 0}, {"block_sizes": {-1: 128, -2: 128}}])
def test_modelopt_fp8(save, arguments):
    fp8 = pytest.importorskip("modelopt.torch.quantization.qtensor.fp8_tensor")
    tensor, scale = fp8.FP8QTensor.quantize(torch.randn(N, K), **arguments)
    path = save(
        {"weight": tensor._quantized_data, "weight_scale": scale}, {"quantization_config": {"quant_algo": "FP8"}}
    )
    assert writer_of(path) == "ModelOpt"
    assert_reads_as(path, tensor.dequantize(scale=scale, block_sizes=arguments.get("block_sizes")))


def test_modelopt_mxfp8(save):
    mxfp8 = pytest.importorskip("modelopt.torch.quantization.qtensor.mxfp8_tensor")
    tensor, scale = mxfp8.MXFP8QTensor.quantize(torch.randn(N, K))
    assert_reads_as(save({"weight": tensor._quantized_data, "weight_scale": scale}), tensor.dequantize(scale=scale))


def test_fp8_of_transformers(save):
    fp8 = pytest.importorskip("transformers.integrations.finegrained_fp8")
    config = pytest.importorskip("transformers").FineGrainedFP8Config()
    quantizer = SimpleNamespace(quantization_config=config)
    tensors = fp8.Fp8Quantize(quantizer).convert({"layer.weight": [torch.randn(N, K)]})
    codes, scales = tensors["layer.weight"], tensors["layer.weight_scale_inv"]
    path = save({"weight": codes, "weight_scale_inv": scales}, {"quantization_config": config.to_dict()})
    assert_reads_as(path, codes.float() * scales.repeat_interleave(128, 0).repeat_interleave(128, 1))


@pytest.mark.parametrize(("mode", "bits"), [("affine", 5), ("affine", 6), ("affine", 8), ("mxfp8", 8)])
def test_mlx(save, mode, bits):
    mx = pytest.importorskip("mlx.core")
    options = {"group_size": 32, "bits": bits, "mode": mode}
    arrays = mx.quantize(mx.array(torch.randn(N, K).numpy()), **options)
    path = save({}, {"quantization": options})
    named = dict(zip(["layer.weight", "layer.scales", "layer.biases"], arrays, strict=False))
    mx.save_safetensors(str(path / "model.safetensors"), named)
    assert_array_equal(layer_weights(path, (N, K)), np.array(mx.dequantize(*arrays, dtype=mx.float32, **options)))
