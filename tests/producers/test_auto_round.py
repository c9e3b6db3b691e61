"""Whole models, as AutoRound exports them after rounding to nearest, beside the layers that it would run them with."""

import pytest
import torch
from library import assert_reads_as, layer_weights, writer_of
from safetensors.torch import load_file

UP, DOWN = "model.layers.0.mlp.up_proj", "model.layers.0.mlp.down_proj"
SHAPES = {UP: (192, 128), DOWN: (128, 192)}


@pytest.fixture
def export(llama, tmp_path):
    auto_round = pytest.importorskip("auto_round")
    import tokenizers
    import transformers

    def run(layout="auto_round", **options):
        vocabulary = tokenizers.models.WordLevel({f"w{i}": i for i in range(64)}, "w0")
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(vocabulary))
        llama.to(torch.bfloat16).save_pretrained(tmp_path / "model")
        tokenizer.save_pretrained(tmp_path / "model")
        settings = {"iters": 0, "disable_opt_rtn": True, "device_map": "cpu", "enable_torch_compile": False}
        source = (str(tmp_path / "model"),) if options.get("model_free") else (llama, tokenizer)
        auto_round.AutoRound(*source, **settings, **options).quantize_and_save(str(tmp_path / "4bit"), format=layout)
        (config,) = (tmp_path / "4bit").rglob("config.json")
        assert writer_of(config.parent) == "AutoRound"
        return config.parent

    return run


def tensors_of(folder, name):
    tensors = {key: tensor for file in folder.glob("*.safetensors") for key, tensor in load_file(file).items()}
    return {key.removeprefix(name + "."): tensor for key, tensor in tensors.items() if key.startswith(name)}


def run_as_gptq(tensors, group_size, less_one):
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    k, n = 8 * len(tensors["qweight"]), tensors["scales"].shape[1]
    layer = (qlinear_torch_zp if less_one else qlinear_torch).QuantLinear(4, group_size, k, n, False)
    layer.load_state_dict({part: tensors[part] for part in ("qweight", "qzeros", "scales")})
    return layer.float()(torch.eye(k)).T


@pytest.mark.parametrize(
    ("layout", "symmetric", "less_one"),
    [
        ("auto_round", True, True),
        ("auto_round", False, False),
        ("auto_round:gptqmodel", False, False),
        ("auto_round:auto_gptq", False, True),
        ("auto_gptq", True, True),
    ],
)
def test_tensors_of_gptq(export, layout, symmetric, less_one):
    folder = export(layout, scheme="W4A16", group_size=32, sym=symmetric, layer_config={"q_proj": {"bits": 2}})
    assert_reads_as(folder, run_as_gptq(tensors_of(folder, DOWN), 32, less_one), name=DOWN)
    with pytest.raises(RuntimeError, match="2-bit GPTQ"):
        layer_weights(folder, (128, 128), "model.layers.0.self_attn.q_proj")


@pytest.mark.parametrize(("layout", "symmetric"), [("auto_round", False), ("auto_awq", True)])
def test_tensors_of_awq(export, layout, symmetric):
    folder = export(layout, scheme="W4A16", group_size=32, sym=symmetric)
    from auto_round.export.export_to_awq.utils import dequantize_gemm

    tensors = tensors_of(folder, DOWN)
    expected = dequantize_gemm(tensors["qweight"], tensors["qzeros"], tensors["scales"], 4, 32).T
    assert_reads_as(folder, expected, name=DOWN)


@pytest.mark.parametrize("symmetric", [True, False])
def test_padding_to_whole_groups_has_weights_of_zero(export, symmetric):
    folder = export(scheme="W4A16", group_size=128, sym=symmetric, model_free=True)
    assert_reads_as(folder, run_as_gptq(tensors_of(folder, DOWN), 128, less_one=symmetric), name=DOWN)
    assert not layer_weights(folder, (128, 256), DOWN)[:, 192:].any()


@pytest.mark.parametrize(("scheme", "scheme_of_up"), [("MXINT4", "MXINT4"), ("MXFP4", "MXINT4"), ("MXINT4", "MXFP4")])
def test_microscaling(export, scheme, scheme_of_up):
    folder = export(scheme=scheme, layer_config={"up_proj": scheme_of_up})
    from auto_round.experimental.qmodules import mx
    from auto_round.schemes import PRESET_SCHEMES

    for name, own in ((DOWN, scheme), (UP, scheme_of_up)):
        layer = getattr(mx, f"{own}QuantLinear")(*reversed(SHAPES[name]), PRESET_SCHEMES[own])
        layer.load_state_dict(tensors_of(folder, name))
        assert_reads_as(folder, layer.dequant_weight_online(), name=name)


@pytest.mark.parametrize("layout", ["auto_round", "llm_compressor"])
def test_e5m3_scales_are_named(export, layout):
    folder = export(layout, scheme="NVFP4_E5M3", model_free=True)
    with pytest.raises(RuntimeError, match="E5M3"):
        layer_weights(folder, SHAPES[DOWN], DOWN)


def test_rotation_is_refused(export):
    calibration = {"dataset": [torch.randint(64, (1, 16))], "nsamples": 1, "seqlen": 16, "batch_size": 1}
    folder = export(scheme="MXFP4", rotation_config="default", **calibration)
    with pytest.raises(RuntimeError, match="rotation_config"):
        layer_weights(folder, SHAPES[DOWN], DOWN)
