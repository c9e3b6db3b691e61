"""PEFT's adapters apply whole, or raise."""

import copy
import shutil

import peft
import pytest
import torch
import transformers
from model_files import (
    QWEN_MOE,
    awq,
    gptq,
    tiny_model,
    write_quantized,
)
from packaging.version import Version
from safetensors.torch import load_file, save_file
from support import error
from twins import TOKENS, count, logits

import nybble
from nybble.torch import Experts


def test_an_adapter_on_a_fused_layer_counts(tmp_path):
    model = nybble.from_pretrained(write_quantized(tiny_model("llama"), awq, tmp_path)[0], fuse=True)
    before = logits(model)
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["qkv_proj"], init_lora_weights=False))
    assert error(logits(adapted), before) > 0.01


def test_lora_trains_saves_and_reloads(device, tmp_path):
    folder, _ = write_quantized(tiny_model("llama"), gptq, tmp_path)
    base = nybble.from_pretrained(folder, device=device)
    before, tokens = logits(base), TOKENS.to(device)
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj", "down_proj"]))
    optimizer = torch.optim.Adam([one for one in model.parameters() if one.requires_grad], 1e-2)
    losses = []
    for _ in range(10):
        optimizer.zero_grad()
        losses.append(model(tokens, labels=tokens).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.8 * losses[0]
    assert model.get_submodule("base_model.model.model.layers.0.self_attn.q_proj.lora_B.default").weight.any()
    model.save_pretrained(tmp_path / "adapter")
    again = peft.PeftModel.from_pretrained(nybble.from_pretrained(folder, device=device), tmp_path / "adapter")
    assert torch.equal(logits(again), logits(model))
    with again.disable_adapter():
        assert torch.equal(logits(again), before)


def save_adapter(dense, folder, **settings):
    """Gives the logits with it."""
    adapted = peft.get_peft_model(copy.deepcopy(dense), peft.LoraConfig(init_lora_weights=False, **settings))
    adapted.save_pretrained(folder)
    return logits(adapted)


def test_an_adapter_in_the_folder_or_beside_it_applies(device, tmp_path):
    folder, dense = write_quantized(tiny_model("llama"), awq, tmp_path)
    dense.name_or_path = str(folder)
    wanted = save_adapter(dense, tmp_path / "adapter", target_modules=["q_proj", "up_proj"])
    assert error(wanted, logits(dense)) > 0.1
    assert error(logits(nybble.from_pretrained(tmp_path / "adapter", device=device)), wanted) < 3e-4
    shutil.copytree(tmp_path / "adapter", folder, dirs_exist_ok=True)
    model = nybble.from_pretrained(folder, device=device)
    assert error(logits(model), wanted) < 3e-4
    model.save_pretrained(tmp_path / "again")
    assert error(logits(nybble.from_pretrained(tmp_path / "again", device=device)), wanted) < 3e-4


def test_an_adapter_in_the_folder_needs_peft(tmp_path, monkeypatch):
    folder, dense = write_quantized(tiny_model("llama"), awq, tmp_path)
    save_adapter(dense, folder, target_modules=["q_proj"])
    monkeypatch.setattr("nybble._transformers.checks.is_peft_available", lambda: False)
    with pytest.raises(ImportError, match="needs the package peft"):
        nybble.from_pretrained(folder)


@pytest.mark.parametrize("layer", ["gate_proj", "up_proj", "k_proj"])
def test_an_adapter_for_a_layer_that_was_fused_is_refused(layer, tmp_path):
    folder, dense = write_quantized(tiny_model("llama"), awq, tmp_path)
    save_adapter(dense, tmp_path / "adapter", target_modules=[layer, "down_proj"])
    with pytest.raises(ValueError, match="fuse=False"):
        peft.PeftModel.from_pretrained(nybble.from_pretrained(folder, fuse=True), tmp_path / "adapter")
    with pytest.raises(ValueError, match="fuse=False"):
        nybble.from_pretrained(folder, fuse=True).load_adapter(tmp_path / "adapter")


@pytest.mark.filterwarnings("ignore:.*dequantized")
def test_an_adapter_for_experts_needs_ordinary_ones(tmp_path):
    folder, dense = write_quantized(tiny_model("qwen3_moe", **QWEN_MOE), awq, tmp_path)
    targets = {"target_modules": ["q_proj"], "target_parameters": ["mlp.experts.gate_up_proj"]}
    wanted = save_adapter(dense, tmp_path / "adapter", **targets)
    with pytest.raises(NotImplementedError, match="ignore="):
        peft.PeftModel.from_pretrained(nybble.from_pretrained(folder), tmp_path / "adapter")
    shutil.copytree(tmp_path / "adapter", folder, dirs_exist_ok=True)
    with pytest.raises(NotImplementedError, match="ignore="):
        nybble.from_pretrained(folder)
    model = nybble.from_pretrained(folder, ignore=["experts"])
    assert count(model, Experts) == 0
    assert error(logits(model), wanted) < 3e-4


@pytest.mark.parametrize(
    ("settings", "fuse", "remedy"),
    [
        ({"bias": "all"}, True, "fuse=False"),
        ({"modules_to_save": ["q_proj"]}, True, "fuse=False"),
        ({"modules_to_save": ["up_proj"]}, True, "fuse=False"),
        ({"target_parameters": ["down_proj.weight"]}, False, r'ignore=\["down_proj"\]'),
    ],
)
def test_no_part_of_an_adapter_is_dropped(settings, fuse, remedy, tmp_path):
    folder, dense = write_quantized(tiny_model("llama", attention_bias=True), awq, tmp_path)
    save_adapter(dense, tmp_path / "adapter", target_modules=["o_proj"], **settings)
    with pytest.raises((ValueError, NotImplementedError), match=remedy):
        peft.PeftModel.from_pretrained(nybble.from_pretrained(folder, fuse=fuse), tmp_path / "adapter")


def test_an_adapter_that_lacks_tensors_is_refused(tmp_path):
    folder, dense = write_quantized(tiny_model("llama"), awq, tmp_path)
    save_adapter(dense, tmp_path / "adapter", target_modules=["o_proj"])
    file = tmp_path / "adapter/adapter_model.safetensors"
    save_file({name: one for name, one in load_file(file).items() if ".1." not in name}, file)
    with pytest.raises(ValueError, match=r"lacks .*layers\.1"):
        nybble.from_pretrained(folder).load_adapter(tmp_path / "adapter")


@pytest.mark.skipif(
    Version(transformers.__version__) < Version("5.27"),
    reason="older transformers finds no adapter in a local subfolder",
)
def test_an_adapter_may_lie_in_a_subfolder(tmp_path):
    folder, dense = write_quantized(tiny_model("llama"), awq, tmp_path)
    dense.name_or_path = str(folder)
    wanted = save_adapter(dense, tmp_path / "adapters/one", target_modules=["o_proj"])
    model = nybble.from_pretrained(tmp_path / "adapters", adapter_kwargs={"subfolder": "one"})
    assert error(logits(model), wanted) < 3e-4
