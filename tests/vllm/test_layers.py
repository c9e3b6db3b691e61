"""vLLM's own classes make the parameters, choose the kernel, and cut and load the shards."""

import dataclasses
import hashlib
from types import SimpleNamespace

import pytest
import torch
from checkpoints import AWQ, COMPRESSED, GPTQ, LAYOUTS, W4A8, Integers
from support import error
from vllm import envs
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.lora.layers.utils import _get_lora_device
from vllm.model_executor.kernels.linear import MPLinearLayerConfig, choose_mp_linear_kernel
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.platforms import current_platform
from vllm.scalar_type import scalar_types

from nybble._vllm import blobs, register
from nybble._vllm.dense import NybbleLinearKernel
from nybble.torch._blobs import marked_descriptor

pytestmark = pytest.mark.usefixtures("worker")

DEVICE = current_platform.device_type
INPUTS = 1024
TOLERANCES = {torch.float16: 5e-4, torch.bfloat16: 3e-3}  # the rounding of y, and in the GEMM that of the weights
each_layout = pytest.mark.parametrize("layout", LAYOUTS, ids=str)


def kernel_of(layer):
    holder = getattr(layer, "scheme", layer.quant_method)
    return getattr(holder, "kernel", None) or holder.linear_kernel


def loaded(kind, sizes, layout, parts, dtype=torch.bfloat16, inputs=INPUTS, **options):
    """`parts` gives the tensors for each shard id of a fused layer, or for None."""
    config = get_quantization_config("modelopt_fp4" if layout.method == "modelopt" else layout.method).from_config(
        layout.config()
    )
    config.modules_in_block_to_quantize = ["mlp.proj"]  # which an engine reads from a GPTQ checkpoint's tensors
    options = {"bias": False, "prefix": "model.layers.0.mlp.proj"} | options
    engine = VllmConfig()
    engine.model_config = SimpleNamespace(dtype=dtype, quantization_config=None)
    with torch.device(DEVICE), set_current_vllm_config(engine):
        layer = kind(inputs, *sizes, quant_config=config, params_dtype=dtype, return_bias=False, **options)
    for shard_id, tensors in parts.items():
        for suffix, tensor in tensors.items():
            if (parameter := getattr(layer, suffix[1:], None)) is not None:
                parameter.weight_loader(parameter, tensor, *[shard_id] * (shard_id is not None))
    layer.quant_method.process_weights_after_loading(layer)
    assert type(kernel_of(layer)).__name__.startswith("Nybble")
    return layer


def activations(rows, dtype=torch.bfloat16):
    return torch.randn(rows, INPUTS).to(DEVICE, dtype)


def product(x, weights):
    return x.cpu().double() @ weights.double().T


@each_layout
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_multiplies(layout, dtype):
    (tensors, weights), bias = layout(320, INPUTS), torch.randn(320).to(dtype)
    layer = loaded(linear.ColumnParallelLinear, [320], layout, {None: tensors | {".bias": bias}}, dtype, bias=True)
    for rows in (1, 7, 100):
        x = activations(rows, dtype)
        assert error(layer(x), product(x, weights) + bias) < TOLERANCES[dtype]
    assert torch.equal(layer(x.view(4, 25, -1)), layer(x).view(4, 25, -1))


@each_layout
@pytest.mark.parametrize("count", [2, 4])
def test_shards_of_the_inputs_add_up(layout, count, ranks):
    (tensors, weights), x = layout(192, INPUTS), activations(5)
    total = 0
    for rank in ranks(count):
        layer = loaded(linear.RowParallelLinear, [192], layout, {None: tensors}, reduce_results=False)
        total += layer(x.chunk(count, dim=1)[rank]).double()
    assert error(total, product(x, weights)) < TOLERANCES[x.dtype]


@pytest.mark.parametrize("layout", [GPTQ, AWQ, COMPRESSED, Integers("compressed-tensors", zero_points=True)], ids=str)
@pytest.mark.parametrize("count", [2, 4, 8])
def test_shards_that_cut_groups_add_up(layout, count, ranks):
    (tensors, weights), x = layout(192, 384), activations(5)[:, :384]
    total = 0
    for rank in ranks(count):
        layer = loaded(linear.RowParallelLinear, [192], layout, {None: tensors}, inputs=384)
        total += layer(x.chunk(count, dim=1)[rank]).double()
    assert error(total, product(x, weights)) < TOLERANCES[x.dtype]


@each_layout
@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize(
    ("kind", "sizes", "outputs"),
    [
        (linear.MergedColumnParallelLinear, [[256, 256]], {0: 256, 1: 256}),
        (linear.QKVParallelLinear, [128, 4, 2], {"q": 512, "k": 256, "v": 256}),
    ],
    ids=["gate_up", "qkv"],
)
def test_shards_of_fused_layers(layout, count, kind, sizes, outputs, ranks):
    parts, x = {shard_id: layout(n, INPUTS) for shard_id, n in outputs.items()}, activations(5)
    for rank in ranks(count):
        layer = loaded(kind, sizes, layout, {shard_id: tensors for shard_id, (tensors, _) in parts.items()})
        weights = torch.cat([weights.chunk(count)[rank] for _, weights in parts.values()])
        assert error(layer(x), product(x, weights)) < TOLERANCES[x.dtype]


@pytest.mark.parametrize("layout", [GPTQ, AWQ, COMPRESSED], ids=str)
def test_keeps_the_names_for_lora_and_one_copy_of_the_weights(layout):
    tensors, _ = layout(512, INPUTS)
    layer = loaded(linear.ColumnParallelLinear, [512], layout, {None: tensors})
    parameters = dict(layer.named_parameters())
    dropped_by_vllm = {"g_idx"} if layout is GPTQ else set()
    assert {suffix[1:] for suffix in tensors} - dropped_by_vllm <= set(parameters)
    assert _get_lora_device(layer).type == DEVICE
    assert sum(one.nbytes for one in parameters.values()) < 1.15 * 512 * INPUTS / 2


def test_declares_the_blob_unchanged_until_it_is_offloaded():
    layer = loaded(linear.ColumnParallelLinear, [256], GPTQ, {None: GPTQ(256, INPUTS)[0]})
    assert marked_descriptor(layer.qweight) is not None
    layer.qweight.data = layer.qweight.data.clone()
    assert marked_descriptor(layer.qweight) is None


def test_a_parameter_that_was_offloaded_is_left_for_vllm_to_offload_again(monkeypatch):
    pack = NybbleLinearKernel.process_weights_after_loading

    def from_offloaded(kernel, layer):
        layer.qweight._vllm_is_uva_offloaded = True
        pack(kernel, layer)

    monkeypatch.setattr(NybbleLinearKernel, "process_weights_after_loading", from_offloaded)
    layer = loaded(linear.ColumnParallelLinear, [256], GPTQ, {None: GPTQ(256, INPUTS)[0]})
    assert not hasattr(layer.qweight, "_vllm_is_uva_offloaded")


def test_the_packing_keys_the_cache_of_compiled_models(monkeypatch):
    def key_with(layout):
        monkeypatch.setattr(blobs, "packings", hashlib.sha256())
        register()
        loaded(linear.ColumnParallelLinear, [256], layout, {None: layout(256, INPUTS)[0]})
        return envs.compile_factors()["NYBBLE_VLLM"]

    assert key_with(AWQ) == key_with(AWQ) != key_with(COMPRESSED)


def test_refuses_reloaded_weights_that_pack_otherwise():
    def reloaded(layer, tensors):
        for name in ("qweight", "scales"):
            getattr(layer, name).data = tensors[f".{name}"].to(DEVICE)
        layer.quant_method.process_weights_after_loading(layer)

    layer = loaded(linear.ColumnParallelLinear, [256], GPTQ, {None: GPTQ(256, INPUTS)[0]}, torch.float16)
    reloaded(layer, GPTQ(256, INPUTS)[0])
    with pytest.raises(ValueError, match="pack otherwise"):
        reloaded(layer, Integers("gptq", 32)(256, INPUTS)[0])


@pytest.mark.skipif(DEVICE != "cuda", reason="FP8 activations are for CUDA")
@pytest.mark.parametrize(("layout", "setting"), [(W4A8, "0"), (COMPRESSED, "1"), (COMPRESSED, "0")], ids=str)
def test_fp8_activations_follow_the_checkpoint_or_the_setting(layout, setting, monkeypatch):
    monkeypatch.setenv("NYBBLE_VLLM_FP8", setting)
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")  # so that even this small a product takes FP8 where it may
    (tensors, weights), x = layout(256, INPUTS), activations(200)
    own = error(loaded(linear.ColumnParallelLinear, [256], layout, {None: tensors})(x), product(x, weights))
    assert 1e-2 < own < 5e-2 if layout is W4A8 or setting == "1" else own < TOLERANCES[x.dtype]


def test_compiles_into_one_graph():
    layer, x = loaded(linear.ColumnParallelLinear, [256], GPTQ, {None: GPTQ(256, INPUTS)[0]}), activations(3)
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))


def test_follows_vllms_batch_invariance(monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    layer = loaded(linear.ColumnParallelLinear, [256], COMPRESSED, {None: COMPRESSED(256, INPUTS)[0]})
    x = activations(200)
    assert torch.equal(torch.cat([layer(x[:1]), layer(x[1:13]), layer(x[13:])]), layer(x))


def test_logs_each_kind_of_layer_once(log):
    for index in range(3):
        loaded(
            linear.ColumnParallelLinear, [64], AWQ, {None: AWQ(64, INPUTS)[0]}, prefix=f"model.layers.{index}.logged"
        )
    assert log() == ["nybble takes model.layers.*.logged, of 64 outputs and 1024 inputs"]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"weight_type": scalar_types.uint2b2}, "the weights are uint2b2"),
        ({"weight_type": scalar_types.float4_e2m1f}, "the weights are float4_e2m1f"),
        ({"act_type": torch.int8}, "the activations are torch.int8"),
        ({"partition_weight_shape": (192, 256)}, "divide the 192 inputs"),
    ],
)
def test_says_what_it_leaves_to_others(change, reason, log):
    shape = 384, 256
    config = MPLinearLayerConfig(shape, shape, scalar_types.uint4b8, torch.bfloat16, 128, False)
    assert choose_mp_linear_kernel(config) is NybbleLinearKernel
    assert not NybbleLinearKernel.can_implement(dataclasses.replace(config, **change))[0]
    [line] = log()
    assert reason in line
