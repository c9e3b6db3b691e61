"""`save_pretrained`. test_every_model.py reopens each architecture."""

import copy
import json
import sys

import pytest
import torch
import transformers
from architectures import tiny_architecture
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


def test_a_save_costs_neither_the_unquantized_source_nor_another_models_settings(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path / "source")
    other, _ = write_quantized(tiny_model("llama"), awq, tmp_path)
    (other / "model.safetensors").rename(other / "awq_model.safetensors")
    (other / "quant_config.json").write_text(json.dumps(CONFIGS[awq]))
    model = nybble.from_pretrained(tmp_path, subfolder="source")
    for folder, reason in ((tmp_path / "source", "is not quantized"), (other, "would lose its settings")):
        before = contents(folder)
        with pytest.raises(FileExistsError, match=reason):
            model.save_pretrained(folder)
        assert contents(folder) == before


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


def plain_logits(folder, **options):
    return logits(transformers.AutoModelForCausalLM.from_pretrained(folder, **options))


def test_the_text_model_of_a_multimodal_one_gets_the_copy_too(tmp_path):
    tiny_architecture("qwen3_5_moe", "AutoModelForImageTextToText").save_pretrained(tmp_path / "16bit")
    model = nybble.from_pretrained(tmp_path / "16bit", device="cpu", quantize={"zero_points": True})
    model.save_pretrained(tmp_path / "saved")
    assert error(plain_logits(tmp_path / "saved"), logits(model)) < 1e-3
    text = nybble.from_pretrained(tmp_path / "saved", device="cpu", auto_class=transformers.AutoModelForCausalLM)
    assert torch.equal(logits(text), logits(model))
    model.save_pretrained(tmp_path / "saved", for_transformers=False)
    with pytest.raises((OSError, ValueError), match="dequantized-for-transformers"):
        plain_logits(tmp_path / "saved")


def test_a_config_that_is_saved_alone_still_describes_the_files(tmp_path):
    folder, _ = write_quantized(tiny_model("llama"), awq, tmp_path)
    model = nybble.from_pretrained(folder, device="cpu")
    model.config.save_pretrained(folder)
    assert json.loads((folder / "config.json").read_text())["quantization_config"] == CONFIGS[awq]
    assert torch.equal(plain_logits(folder, config=model.config), logits(model))
    model.save_pretrained(tmp_path / "saved")
    model.config.save_pretrained(tmp_path / "saved")
    assert error(plain_logits(tmp_path / "saved"), logits(model)) < 2e-3


def test_a_config_that_lost_its_copy_fails_in_transformers(tmp_path):
    tiny_model("gpt2").save_pretrained(tmp_path / "16bit")
    model = nybble.from_pretrained(tmp_path / "16bit", device="cpu")
    model.save_pretrained(tmp_path / "saved")
    model.config.save_pretrained(tmp_path / "saved")
    with pytest.raises(ValueError, match="quant_method"):
        plain_logits(tmp_path / "saved")
    assert torch.equal(logits(nybble.from_pretrained(tmp_path / "saved", device="cpu")), logits(model))


def test_other_models_of_the_folder_come_to_no_harm(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path / "16bit")
    model, before = nybble.from_pretrained(tmp_path / "16bit", device="cpu"), contents(tmp_path / "16bit")
    with pytest.raises(FileExistsError, match=r"also holds model\.safetensors"):
        model.save_pretrained(tmp_path / "16bit", variant="q4")
    assert contents(tmp_path / "16bit") == before
    for variant in ("a", "b"):
        model.save_pretrained(tmp_path / "saved", variant=variant)
    assert torch.equal(logits(nybble.from_pretrained(tmp_path / "saved", device="cpu", variant="a")), logits(model))
    (tmp_path / "saved/adapter_config.json").write_text("{}")
    with pytest.raises(FileExistsError, match="holds an adapter"):
        model.save_pretrained(tmp_path / "saved")


def test_the_copy_is_of_the_state_dict_that_is_given(tmp_path):
    dense = tiny_model("gpt2")
    dense.save_pretrained(tmp_path / "one")
    dense.transformer.h[0].mlp.c_fc.weight.data *= -1
    dense.save_pretrained(tmp_path / "other")
    one, other = (nybble.from_pretrained(tmp_path / name, device="cpu") for name in ("one", "other"))
    one.save_pretrained(tmp_path / "saved", state_dict=other.state_dict())
    assert error(plain_logits(tmp_path / "saved"), logits(other)) < 3e-4


def test_a_model_with_no_packed_layer_is_saved_as_it_came(tmp_path):
    tiny_model("llama").bfloat16().save_pretrained(tmp_path / "16bit")
    nybble.from_pretrained(tmp_path / "16bit", device="cpu", quantize=False).save_pretrained(tmp_path / "saved")
    assert contents(tmp_path / "saved") == contents(tmp_path / "16bit")


def test_the_saved_files_load_as_a_state_dict_under_their_original_names(tmp_path):
    """As Trainer resumes."""
    tiny_model("gpt_neox").save_pretrained(tmp_path / "16bit")
    trained, resumed = (nybble.from_pretrained(tmp_path / "16bit", device="cpu") for _ in range(2))
    trained.get_output_embeddings().weight.data *= 2
    trained.save_pretrained(tmp_path / "saved")
    resumed.load_state_dict(load_file(tmp_path / "saved/model.safetensors"), False)
    assert torch.equal(logits(resumed), logits(trained))
