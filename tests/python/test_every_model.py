"""Loading and saving tiny models, judged by plain transformers. NYBBLE_ALL_ARCHITECTURES tries every architecture."""

import os
import re

import pytest
import torch
from architectures import ARCHITECTURES, logits, skip_if_transformers_cannot_judge, tiny_architecture
from model_files import GROUP, ROUNDED, rounded, write_model
from safetensors.torch import load_file
from support import error
from transformers.pytorch_utils import Conv1D
from twins import count, dequantized

import nybble

pytest.importorskip("compressed_tensors")
pytestmark = pytest.mark.filterwarnings("ignore:.*dequantized")

# One for each kind of trouble: modules that read a weight, tensors that transformers rearranges, and kinds of experts.
SAMPLE = (
    "clip deepseek_v32 deepseek_v4 gemma4_text gpt2 gpt_oss granitemoe hrm_text llama4_text llava mamba mixtral "
    "nemotron_h qwen3_vl_moe siglip t5 whisper"
)
EVERY = bool(os.environ.get("NYBBLE_ALL_ARCHITECTURES"))
TOLERANCE = 1e-4
REFUSED = {"inkling_text": "gate.global_scale' whose effect on the product is unknown"}


@pytest.fixture(autouse=True)
def unrounded_activations(monkeypatch):
    """Rounding x on the CPU would now and then tip a router's choice."""
    monkeypatch.setitem(nybble._products._ACTIVATIONS, "int16", nybble._products._ACTIVATIONS["f32"])


def save_tiny(auto_class, kind, folder):
    try:
        model = tiny_architecture(kind, auto_class)
        model.save_pretrained(folder)
        opened, report = type(model).from_pretrained(folder, output_loading_info=True)
        assert not report["missing_keys"]
        assert error(logits(opened), logits(model)) < 1e-4
    except Exception as problem:
        if kind in SAMPLE.split():
            raise
        pytest.skip(f"transformers cannot build and reopen a tiny {kind}: {' '.join(repr(problem).split())[:120]}")
    return opened


def write_4_bits(dense, source, folder):
    """Rounds all that a quantizer might, under the published names. Gives the model with those weights."""
    modules = dict(dense.named_modules())
    convolutions = tuple(f"{name.rpartition('.')[2]}.weight" for name in modules if isinstance(modules[name], Conv1D))
    stacks = [module for module in modules.values() if getattr(getattr(module, "down_proj", None), "ndim", 0) == 3]
    has_inputs_first = any(getattr(one, "is_transposed", "Llama4" in type(one).__name__) for one in stacks)
    tensors, values = {}, load_file(source / "model.safetensors")
    for name, tensor in values.items():
        is_stack = tensor.ndim == 3 and ("expert" in name or "moe" in name) and "conv" not in name
        is_transposed = has_inputs_first if is_stack else name.endswith(convolutions)
        is_matrix = tensor.ndim == 2 and name.endswith(".weight") and re.search(r"\.\d+\.(?!.*norm)", name)
        if (is_stack or is_matrix) and tensor.is_floating_point() and tensor.shape[-1 - is_transposed] % GROUP == 0:
            parts, weights = rounded(tensor.mT if is_transposed else tensor)
            values[name] = weights.mT if is_transposed else weights
            tensors |= {name.removesuffix(".weight") + suffix: part for suffix, part in parts.items()}
        else:
            tensors[name] = tensor
    write_model(folder, dense.config, tensors, quantization_config=ROUNDED)
    return type(dense).from_pretrained(write_model(folder.with_name("rounded"), dense.config, values))


def check_saved(model, folder):
    model.save_pretrained(folder)
    opened, report = type(model).from_pretrained(folder, output_loading_info=True)
    assert (count(opened), report["missing_keys"]) == (0, set())
    assert error(logits(opened), logits(model)) < TOLERANCE
    again = nybble.from_pretrained(folder, device="cpu")
    assert count(again) == count(model)
    assert torch.equal(logits(again), logits(model))


@pytest.mark.parametrize(("auto_class", "kind"), [one for one in ARCHITECTURES if EVERY or one[1] in SAMPLE.split()])
def test_quantizes_loads_and_saves(auto_class, kind, tmp_path, record_property):
    dense = save_tiny(auto_class, kind, tmp_path / "16bit")
    wanted = write_4_bits(dense, tmp_path / "16bit", tmp_path / "4bit")

    quantized = nybble.from_pretrained(tmp_path / "16bit", device="cpu")
    assert type(quantized) is type(dense)
    assert count(quantized) > 0
    assert error(logits(quantized), logits(dequantized(quantized, dense))) < TOLERANCE
    skip_if_transformers_cannot_judge(kind)
    check_saved(quantized, tmp_path / "saved")
    record_property("needs a dequantized copy", any((tmp_path / "saved").glob("dequantized*")))

    if kind in REFUSED:
        with pytest.raises(NotImplementedError, match=REFUSED[kind]):
            nybble.from_pretrained(tmp_path / "4bit", device="cpu")
        return
    loaded = nybble.from_pretrained(tmp_path / "4bit", device="cpu")
    assert count(loaded) > 0
    assert error(logits(loaded), logits(wanted)) < TOLERANCE
    check_saved(loaded, tmp_path / "saved")
