"""Whole models, as Quark exports them. Freezing a model rounds its integer layers in place."""

import copy

import pytest
import torch
from library import assert_reads_as, layer_weights, writer_of

UP, DOWN = "model.layers.0.mlp.up_proj", "model.layers.0.mlp.down_proj"


@pytest.fixture
def quark():
    return pytest.importorskip("quark.torch")


@pytest.fixture
def export(quark, llama, tmp_path):
    def run(config, as_awq=False, **options):
        from quark.torch.quantization.config.config import AWQConfig

        model = quark.ModelQuantizer(config).quantize_model(llama, [torch.randint(64, (1, 8))])
        model = quark.ModelQuantizer.freeze(model)
        weights = {name: model.get_submodule(name).weight.detach().clone() for name in (UP, DOWN)}
        if as_awq:  # the export asks for it, but its search would not change the layout
            model.quant_config.algo_config = [AWQConfig()]
        quark.export_safetensors(model, tmp_path, custom_mode="awq" if as_awq else "quark", **options)
        assert writer_of(tmp_path) == "Quark"
        return weights

    return run


def integers(quark, dtype, symmetric):
    config = quark.LLMTemplate.get("llama").get_config(f"{dtype}_wo_32")
    config.global_quant_config.weight.symmetric = symmetric
    return config


@pytest.mark.parametrize("as_awq", [True, False])
@pytest.mark.parametrize("pack_method", ["reorder", "order"])
@pytest.mark.parametrize(("dtype", "symmetric"), [("int4", True), ("int4", False), ("uint4", False)])
def test_integers(quark, export, tmp_path, as_awq, pack_method, dtype, symmetric):
    weights = export(integers(quark, dtype, symmetric), as_awq, pack_method=pack_method)
    if as_awq and dtype == "int4" and not symmetric:
        with pytest.raises(RuntimeError, match="asymmetric int4"):
            layer_weights(tmp_path, weights[DOWN].shape, DOWN)
    else:
        assert_reads_as(tmp_path, weights[DOWN], name=DOWN)


@pytest.mark.parametrize(
    ("scheme", "scheme_of_up"), [("mxfp4", "nvfp4"), ("int4_wo_32", "uint4_wo_64"), ("uint4_wo_32", "mxfp4")]
)
def test_mixed_schemes(quark, llama, export, tmp_path, scheme, scheme_of_up):
    layers = {"*up_proj": scheme_of_up, "*self_attn*": "fp8"}
    empty = copy.deepcopy(llama)
    export(quark.LLMTemplate.get("llama").get_config(scheme, layer_config=layers))
    imported = quark.import_model_from_safetensors(empty, str(tmp_path))
    for name in (UP, DOWN, "model.layers.0.self_attn.q_proj"):
        layer = imported.get_submodule(name)
        assert_reads_as(tmp_path, layer.weight_quantizer(layer.weight.data), name=name)


@pytest.mark.parametrize(
    ("scheme", "words"),
    [("amdfp4_g32", "E5M3"), ("amdfp4_global16", "E5M3"), ("mxfp6_e3m2", "fp6"), ("int4_wo_per_channel", "channel")],
)
def test_other_schemes_are_named(quark, export, tmp_path, scheme, words):
    weights = export(quark.LLMTemplate.get("llama").get_config(scheme))
    with pytest.raises(RuntimeError, match=words):
        layer_weights(tmp_path, weights[DOWN].shape, DOWN)
