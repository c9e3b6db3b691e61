"""`save_pretrained`. test_every_model.py reopens each architecture."""

import copy
import json
import sys

import pytest
import torch
import transformers
from model_files import CONFIGS, GPT_OSS, MIXTRAL, awq, bitsandbytes, gptq, mxfp4, tiny_model, write_quantized
from safetensors.torch import load_file, save_file
from support import error, matrix_of
from twins import TOKENS, count, logits

import nybble
from nybble.torch import Experts

pytestmark = pytest.mark.filterwarnings("ignore:.*dequantized copy")


@pytest.mark.parametrize(
    ("kind", "settings", "writer"), [("llama", {"tie_word_embeddings": True}, gptq), ("mixtral", MIXTRAL, awq)]
)
def test_a_saved_model_loads_again(kind, settings, writer, tmp_path):
    model = nybble.from_pretrained(write_quantized(tiny_model(kind, **settings), writer, tmp_path)[0], device="cpu")
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(nybble.from_pretrained(tmp_path / "saved", device="cpu")), logits(model))


def test_saved_experts_keep_their_own_act_order(tmp_path):
    model = nybble.from_pretrained(write_quantized(tiny_model("mixtral", **MIXTRAL), awq, tmp_path)[0], device="cpu")
    gate_up = [matrix_of("act_order" if i == 1 else "zero_points", n=192, k=64, seed=i) for i in range(4)]
    model.model.layers[0].mlp.experts = Experts(gate_up, [matrix_of(n=64, k=96)] * 4)
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(nybble.from_pretrained(tmp_path / "saved", device="cpu")), logits(model))


def test_saves_what_it_quantized_and_refuses_the_rest(tmp_path):
    tiny_model("llama", hidden_size=192).save_pretrained(tmp_path / "wide")
    model = nybble.from_pretrained(tmp_path / "wide", device="cpu", quantize={"group_size": 64})
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(nybble.from_pretrained(tmp_path / "saved", device="cpu")), logits(model))
    config = json.loads((tmp_path / "saved/config.json").read_text())["quantization_config"]
    assert {group["weights"]["group_size"] for group in config["config_groups"].values()} == {32}
    assert config["ignore"] == ["lm_head"]
    with pytest.raises(NotImplementedError, match="fuse=False"):
        nybble.from_pretrained(tmp_path / "wide", fuse=True).save_pretrained(tmp_path / "no")
    with pytest.raises(NotImplementedError, match="state_dict"):
        nybble.from_pretrained(write_quantized(tiny_model("llama"), bitsandbytes, tmp_path)[0]).save_pretrained(
            tmp_path / "no"
        )
    assert not (tmp_path / "no").exists()


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("kind", "settings", "writer"), [("llama", {}, gptq), ("mixtral", MIXTRAL, awq), ("gpt_oss", GPT_OSS, None)]
)
def test_what_transformers_cannot_read_gets_a_copy_or_fails_there(kind, settings, writer, device, tmp_path):
    write_quantized(tiny_model(kind, **settings), writer or mxfp4, tmp_path)
    model = nybble.from_pretrained(tmp_path / ("quantized" if writer else "dense"), device=device)
    with pytest.warns(UserWarning, match="for_transformers=False"):
        model.save_pretrained(tmp_path / "saved")
    opened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert count(opened) == 0
    assert error(logits(opened), logits(model)) < 3e-4
    model.save_pretrained(tmp_path / "saved", for_transformers=False)
    assert sorted(contents(tmp_path / "saved")) == ["config.json", "generation_config.json", "model.safetensors"]
    with pytest.raises((OSError, ValueError, ImportError), match="dequantized-for-transformers|actorder"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert torch.equal(logits(nybble.from_pretrained(tmp_path / "saved", device=device)), logits(model))


def test_experts_are_saved_in_4_bits_under_their_published_names(tmp_path):
    tiny_model("mixtral", **MIXTRAL).save_pretrained(tmp_path / "16bit")
    nybble.from_pretrained(tmp_path / "16bit").save_pretrained(tmp_path / "saved")
    assert sorted(contents(tmp_path / "saved")) == sorted(contents(tmp_path / "16bit"))
    assert nybble.Checkpoint(tmp_path / "saved").find("model.layers.1.block_sparse_moe.experts.3.w3").kind == "layer"


def test_a_failed_save_changes_nothing(tmp_path, monkeypatch):
    folder, _ = write_quantized(tiny_model("llama"), awq, tmp_path)
    model, before, written = nybble.from_pretrained(folder), contents(folder), []

    def fill_the_disk(tensors, file, **options):
        written.append(file)
        if len(written) % 2 == 0:
            raise OSError("No space left on device")
        save_file(tensors, file, **options)

    monkeypatch.setattr(sys.modules["transformers.modeling_utils"], "safe_save_file", fill_the_disk)
    for target in (folder, tmp_path / "new/folder"):
        with pytest.raises(OSError, match="No space"):
            model.save_pretrained(target, max_shard_size="20KB")
    assert contents(folder) == before
    assert not (tmp_path / "new").exists()


def test_nothing_of_an_earlier_model_shadows_the_new_one(tmp_path):
    folder, _ = write_quantized(tiny_model("llama"), awq, tmp_path)
    (folder / "quant_config.json").write_text(json.dumps(CONFIGS[awq]))
    (folder / "notes.txt").write_text("mine")
    model = nybble.from_pretrained(folder)
    for size, stale in (("20KB", "model.safetensors"), ("1GB", "model.safetensors.index.json")):
        model.model.norm.weight.data *= 2
        model.save_pretrained(folder, max_shard_size=size)
        assert not {stale, "quant_config.json"} & contents(folder).keys()
        assert torch.equal(logits(nybble.from_pretrained(folder)), logits(model))
    assert sorted(contents(folder)) == ["config.json", "generation_config.json", "model.safetensors", "notes.txt"]


def test_the_checkpoints_type_is_saved_and_no_training_is_lost(tmp_path):
    tiny_model("llama").bfloat16().save_pretrained(tmp_path / "16bit")
    model = nybble.from_pretrained(tmp_path / "16bit", device="cpu")
    model.model.norm.weight.data += 1e-4
    model.save_pretrained(tmp_path / "saved")
    assert (model.dtype, model.config.dtype) == (torch.float32, torch.float32)
    assert json.loads((tmp_path / "saved/config.json").read_text())["dtype"] == "bfloat16"
    assert load_file(tmp_path / "saved/model.safetensors")["lm_head.weight"].dtype == torch.bfloat16
    assert torch.equal(logits(nybble.from_pretrained(tmp_path / "saved", device="cpu")), logits(model))


def test_a_part_of_a_model_and_a_copy_of_it_save_themselves(tmp_path):
    model = nybble.from_pretrained(write_quantized(tiny_model("llama"), awq, tmp_path)[0], device="cpu")
    other = copy.deepcopy(model)
    other.model.norm.weight.data *= 2
    other.model.save_pretrained(tmp_path / "body")
    body = nybble.from_pretrained(tmp_path / "body", device="cpu")
    assert type(body) is transformers.LlamaModel
    assert torch.equal(body(TOKENS).last_hidden_state, 2 * model.model(TOKENS).last_hidden_state)
