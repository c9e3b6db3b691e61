"""`nybble quantize` on tiny models, judged by plain transformers. NYBBLE_ALL_ARCHITECTURES tries every causal one."""

import os
import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from architectures import CAUSAL, logits, skip_if_transformers_cannot_judge, tiny_architecture
from safetensors.torch import load_file, save_file
from support import error

import nybble

pytest.importorskip("compressed_tensors")

# One for each kind of trouble: tied and oddly named heads, routers and embeddings; modules that read their own weight;
# tensors that transformers renames, cuts or joins; experts.
SAMPLE = (
    "bert ctrl falcon gemma4_text gpt2 granitemoe hrm_text hunyuan_v1_moe "
    "llama llama4_text mixtral olmo_hybrid phimoe qwen3_moe"
)
KINDS = CAUSAL if os.environ.get("NYBBLE_ALL_ARCHITECTURES") else SAMPLE.split()
WITH_EXPERTS = CAUSAL if KINDS is CAUSAL else ["mixtral", "qwen3_moe"]

REFUSED = {
    **dict.fromkeys(["gpt2", "gpt-sw3", "openai-gpt"], "stored inputs first"),
    **dict.fromkeys(["inkling2_text", "inkling2_loop_text"], "rearranges some of its layers"),
}


def quantize(folder, *options):
    command = [sys.executable, "-m", "nybble", "quantize", folder / "source", "--output", folder / "4bit", *options]
    return subprocess.run(command, capture_output=True, text=True)


def with_dequantized_weights(folder, stay=None):
    """The source, with each row replaced by the nearest of the 4-bit layers' rows. So it needs none of their names."""
    checkpoint = nybble.Checkpoint(folder / "4bit")
    matrices = [
        checkpoint.expert(entry.name, expert).dequantize(torch.float32)
        for entry in checkpoint.entries()
        if entry.kind == "layer"
        for expert in range(entry.shape[0] if len(entry.shape) == 3 else 1)
    ]
    rows = {k: torch.cat([one for one in matrices if one.shape[1] == k]) for k in {one.shape[1] for one in matrices}}
    keys = {k: torch.nn.functional.normalize(values, dim=1) for k, values in rows.items()}
    kept = load_file(folder / "4bit/model.safetensors").keys()
    tensors = {name: one.clone() for name, one in load_file(folder / "source/model.safetensors").items()}
    for name, tensor in tensors.items():
        if name in kept or "conv1d" in name or (stay and stay in name):
            continue
        for view in (one for one in (tensor, tensor.mT) if one.shape[-1] in rows):
            wanted, k = view.flatten(0, -2), view.shape[-1]
            found = rows[k][(wanted @ keys[k].T).argmax(1)]
            if error(found, wanted) < 0.1:
                view.copy_(found.view(view.shape))
                break
        else:
            pytest.fail(f"{name} is lost")
    shutil.copytree(folder / "source", folder / "dequantized")
    save_file(tensors, folder / "dequantized/model.safetensors", {"format": "pt"})
    return transformers.AutoModelForCausalLM.from_pretrained(folder / "dequantized", dtype=torch.float32)


def save_tiny(kind, folder, **options):
    try:
        model = tiny_architecture(kind)
        logits(model)
        model.save_pretrained(folder / "source", **options)
        report = transformers.AutoModelForCausalLM.from_pretrained(folder / "source", output_loading_info=True)[1]
        assert not report["missing_keys"]
    except Exception as problem:
        if kind in SAMPLE.split():
            raise
        pytest.skip(f"transformers cannot build and reopen a tiny {kind}: {' '.join(repr(problem).split())[:120]}")
    return model


def check_in_transformers(folder, stay=None):
    opened, report = transformers.AutoModelForCausalLM.from_pretrained(folder / "4bit", output_loading_info=True)
    assert not report["missing_keys"]
    assert error(logits(opened), logits(with_dequantized_weights(folder, stay))) < 1e-4
    return opened


@pytest.mark.parametrize("kind", KINDS)
def test_transformers_opens_the_output(kind, tmp_path):
    original = save_tiny(kind, tmp_path)
    run = quantize(tmp_path)
    if kind in REFUSED:
        assert (run.returncode, os.listdir(tmp_path)) == (1, ["source"])
        assert REFUSED[kind] in run.stderr
        return
    assert run.returncode == 0, run.stderr
    skip_if_transformers_cannot_judge(kind)
    if "transformers by itself" in run.stderr:
        with pytest.raises(OSError, match="need-nybble"):
            check_in_transformers(tmp_path)
        pytest.xfail("transformers cannot open this architecture's 4-bit experts")
    opened = check_in_transformers(tmp_path)
    for name, module in original.named_modules():
        is_router = any(word in type(module).__name__ for word in ("Router", "TopKGating", "MoEV1Gate"))
        if is_router or isinstance(module, torch.nn.Embedding) or module is original.get_output_embeddings():
            torch.testing.assert_close(opened.get_submodule(name).state_dict(), module.state_dict(), rtol=0, atol=0)


def save_with_a_layer_for_each_expert(kind, folder):
    """Gives the name of the last such layer."""
    save_tiny(kind, folder)
    layers = [entry.name for entry in nybble.Checkpoint(folder / "source").entries() if ".experts.0." in entry.name]
    if not layers:
        pytest.skip(f"transformers does not save {kind} with a layer for each expert")
    return layers[-1]


@pytest.mark.parametrize("kind", WITH_EXPERTS)
def test_one_ignored_layer_keeps_all_the_experts_of_its_block(kind, tmp_path):
    layer = save_with_a_layer_for_each_expert(kind, tmp_path)
    run = quantize(tmp_path, "--ignore", layer)
    assert run.returncode == 0, run.stderr
    check_in_transformers(tmp_path, stay=layer.partition(".experts.")[0] + ".experts.")


@pytest.mark.parametrize("kind", WITH_EXPERTS)
def test_stacks_become_a_layer_for_each_expert_wherever_transformers_takes_that(kind, tmp_path):
    save_with_a_layer_for_each_expert(kind, tmp_path)
    save_tiny(kind, tmp_path, save_original_format=False)
    run = quantize(tmp_path)
    assert run.returncode == 0, run.stderr
    assert "experts stay" not in run.stderr
    check_in_transformers(tmp_path)


@pytest.mark.parametrize(
    ("kind", "options"),
    [("gemma4_text", []), ("granitemoe", ["--not-for-transformers"]), ("gpt_oss", ["--not-for-transformers"])],
)
def test_nybble_opens_the_experts_that_transformers_cannot(kind, options, tmp_path):
    save_tiny(kind, tmp_path)
    assert quantize(tmp_path, *options).returncode == 0
    model = nybble.from_pretrained(tmp_path / "4bit", device="cpu")
    assert sum(isinstance(module, nybble.torch.Experts) for module in model.modules()) == 4
    assert error(logits(model), logits(with_dequantized_weights(tmp_path))) < 1e-3
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(nybble.from_pretrained(tmp_path / "saved", device="cpu")), logits(model))


def test_the_text_model_of_a_multimodal_one_fails_in_transformers_too(tmp_path):
    tiny_architecture("gemma4", "AutoModelForImageTextToText").save_pretrained(tmp_path / "source")
    assert quantize(tmp_path).returncode == 0
    config = transformers.AutoConfig.from_pretrained(tmp_path / "4bit")
    assert config.text_config.transformers_weights == config.transformers_weights
