"""What people do with any transformers model."""

import copy
import gc
import json
import threading
import weakref

import peft
import pytest
import torch
import transformers
from model_files import (
    CONFIGS,
    GPT_OSS,
    MIXTRAL,
    awq,
    bitsandbytes,
    compressed_tensors,
    gptq,
    mxfp4,
    tiny_model,
    write_model,
    write_quantized,
)
from safetensors.torch import load_file, save_file
from support import error
from twins import TOKENS, count, dequantized, logits

import nybble
from nybble.torch import Linear

Auto = transformers.AutoModelForCausalLM


@pytest.fixture
def llama(tmp_path):
    return write_quantized(tiny_model("llama"), awq, tmp_path)


@pytest.fixture
def registered(monkeypatch):
    auto = transformers.quantizers.auto
    monkeypatch.setattr(auto, "AUTO_QUANTIZATION_CONFIG_MAPPING", dict(auto.AUTO_QUANTIZATION_CONFIG_MAPPING))
    monkeypatch.setattr(auto, "LOADING_ATTRIBUTES_CONFIG_TYPES", auto.LOADING_ATTRIBUTES_CONFIG_TYPES)
    monkeypatch.setattr(
        auto.AutoHfQuantizer, "merge_quantization_configs", auto.AutoHfQuantizer.merge_quantization_configs
    )
    nybble.register()
    nybble.register()


def config_class_for(settings):
    return type(transformers.quantizers.AutoQuantizationConfig.from_dict(settings))


def test_nothing_changes_without_registering(llama):
    nybble.from_pretrained(llama[0])
    assert config_class_for(CONFIGS[awq]) is transformers.AwqConfig
    assert count(Auto.from_pretrained(llama[0].with_name("dense"))) == 0


@pytest.mark.parametrize("writer", [gptq, awq, compressed_tensors, bitsandbytes, mxfp4])
def test_unchanged_code_runs_on_nybble_once_registered(writer, registered, device, tmp_path):
    model = tiny_model("gpt_oss", **GPT_OSS) if writer is mxfp4 else tiny_model("llama")
    folder, dense = write_quantized(model, writer, tmp_path)
    model, report = Auto.from_pretrained(folder, device_map=device, output_loading_info=True)
    assert not any(report.values())
    assert count(model) > 0
    assert error(logits(model), logits(dense)) < 3e-4


def test_code_may_still_pass_the_other_quantizers_config(llama, registered):
    assert count(Auto.from_pretrained(llama[0], quantization_config=transformers.AwqConfig(bits=4))) == 14
    with pytest.warns(UserWarning, match="dequantized"):
        assert count(Auto.from_pretrained(llama[0], quantization_config=transformers.Mxfp4Config(dequantize=True))) == 0


def test_other_widths_stay_with_their_own_quantizers(registered):
    assert config_class_for({"quant_method": "gptq", "bits": 8}) is transformers.GPTQConfig
    assert config_class_for({"quant_method": "gptq", "bits": 4, "dynamic": {"a": {"bits": 8}}}) is nybble.NybbleConfig
    assert config_class_for({"quant_method": "modelopt", "quant_algo": "NVFP4"}) is nybble.NybbleConfig


def test_a_config_gives_options_to_both_kinds_of_checkpoint(llama, registered):
    with pytest.warns(UserWarning, match="already has a `quantization_config`"):
        assert count(Auto.from_pretrained(llama[0], quantization_config=nybble.NybbleConfig(fuse=True))) == 8
    config = nybble.NybbleConfig(group_size=0, scale_type=torch.float32, ignore="mlp")
    model = Auto.from_pretrained(llama[0].with_name("dense"), quantization_config=config)
    assert count(model) == 8
    assert model.model.layers[0].self_attn.o_proj.packed().unpack().arrays().scales.shape == (64, 1)
    assert '"nybble"' in repr(model.config)
    with pytest.raises(TypeError, match="groupsize"):
        nybble.NybbleConfig(groupsize=32)


def test_the_usual_arguments(llama, device):
    folder, dense = llama
    usual = {"device_map": "auto", "torch_dtype": torch.bfloat16, "trust_remote_code": True, "low_cpu_mem_usage": True}
    model = nybble.from_pretrained(
        folder.parent, subfolder=folder.name, use_cache=False, attn_implementation="eager", **usual
    )
    assert (model.dtype, model.config.use_cache, model.config._attn_implementation) == (torch.bfloat16, False, "eager")
    config = transformers.AutoConfig.from_pretrained(folder, rms_norm_eps=0.5)
    model = nybble.from_pretrained(folder, config=config, device_map={"": device})
    assert (model.model.norm.variance_epsilon, config.quantization_config) == (0.5, CONFIGS[awq])
    assert model.model.layers[0].mlp.up_proj.weight.device.type == device
    with pytest.raises(ValueError, match="not both"):
        nybble.from_pretrained(folder, device="cpu", device_map="auto")
    with pytest.raises(NotImplementedError, match="offloads lm_head to disk"):
        nybble.from_pretrained(folder, device_map={"model": "cpu", "lm_head": "disk"})
    with pytest.raises(NotImplementedError, match="to disk"):
        nybble.from_pretrained(folder, device_map="auto", max_memory={"cpu": "60KB"})


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize(("kind", "settings"), [("qwen2", {}), ("gpt_oss", GPT_OSS), ("mixtral", MIXTRAL)])
def test_a_model_spreads_over_a_gpu_and_the_cpu(kind, settings, fuse, cuda, tmp_path):
    tiny_model(kind, num_hidden_layers=6, **settings).save_pretrained(tmp_path / "16bit")
    whole = nybble.from_pretrained(tmp_path / "16bit", device="cpu", fuse=fuse)
    room = {0: whole.get_memory_footprint() * 3 // 4, "cpu": "1GB"}
    model = nybble.from_pretrained(tmp_path / "16bit", device_map="auto", max_memory=room, fuse=fuse)
    assert {one.weight.device.type for one in model.modules() if isinstance(one, Linear)} == {"cuda", "cpu"}
    assert error(logits(model), logits(whole)) < 3e-4
    if not fuse:
        model.save_pretrained(tmp_path / "saved", for_transformers=False)
        assert torch.equal(logits(nybble.from_pretrained(tmp_path / "saved", device="cpu")), logits(whole))


def test_a_pytorch_file_is_quantized(llama):
    folder, dense = llama[0].with_name("dense"), copy.deepcopy(llama[1])
    torch.save(dense.state_dict(), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    model = nybble.from_pretrained(folder)
    assert count(model) == 14
    assert error(logits(model), logits(dequantized(model, dense))) < 3e-4


def test_a_model_with_its_own_code(llama, tmp_path, monkeypatch):
    folder, dense = llama
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    (folder / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class OwnConfig(LlamaConfig): model_type = 'own'\n"
        "class OwnModel(LlamaForCausalLM): config_class = OwnConfig\n"
    )
    own = {"auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}}
    config = (
        json.loads((folder / "config.json").read_text()) | own | {"model_type": "own", "architectures": ["OwnModel"]}
    )
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="trust_remote_code"):
        nybble.from_pretrained(folder, trust_remote_code=False)
    model = nybble.from_pretrained(folder, trust_remote_code=True)
    assert (type(model).__name__, count(model)) == ("OwnModel", 14)
    assert error(logits(model), logits(dense)) < 3e-4
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(nybble.from_pretrained(tmp_path / "saved", trust_remote_code=True)), logits(model))


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize(("kind", "settings"), [("qwen2", {}), ("gpt_oss", GPT_OSS), ("gpt2", {})])
def test_weights_survive_initializing_and_go_with_the_model(kind, settings, fuse, tmp_path):
    dense = tiny_model(kind, **settings)
    dense.save_pretrained(tmp_path)
    model = nybble.from_pretrained(tmp_path, fuse=fuse)
    assert model.num_parameters() == dense.num_parameters()
    assert dense.get_memory_footprint() / 8 < model.get_memory_footprint() < dense.get_memory_footprint()
    before = logits(model)
    model.init_weights()
    wrapper = type(model).__mro__[1](model.config)
    wrapper.body = model.base_model
    wrapper.post_init()
    assert torch.equal(logits(model), before)

    model = nybble.from_pretrained(tmp_path, fuse=fuse)
    logits(model)
    held = [weakref.ref(one.weight) for one in model.modules() if hasattr(one, "weight")]
    gc.disable()
    try:
        del model
        assert not any(one() is not None for one in held)
    finally:
        gc.enable()


def test_a_model_can_be_cast(llama):
    model = nybble.from_pretrained(llama[0])
    assert logits(model.half()).dtype == torch.float16
    assert error(logits(model.float()), logits(llama[1])) < 1e-2


def test_other_threads_build_real_modules_meanwhile(llama, monkeypatch):
    devices, build = [], transformers.LlamaModel.post_init

    def build_beside_a_thread(model):
        thread = threading.Thread(target=lambda: devices.append(torch.nn.Linear(2, 2).weight.device.type))
        thread.start()
        thread.join()
        build(model)

    monkeypatch.setattr(transformers.LlamaModel, "post_init", build_beside_a_thread)
    nybble.from_pretrained(llama[0])
    assert devices == ["cpu"]


def test_distributed_data_parallel_does_not_broadcast_the_blobs(llama, tmp_path):
    model = nybble.from_pretrained(llama[0], device="cpu")
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        parallel = torch.nn.parallel.DistributedDataParallel(model)
        parallel(TOKENS, labels=TOKENS).loss.backward()
    finally:
        torch.distributed.destroy_process_group()
    assert {one.dtype for one in (*parallel.modules_buffers, *parallel.parameters())} == {torch.float32}


@pytest.mark.parametrize(
    "names", [["gptq_model-4bit-32g"], ["model.fp16"], ["model-00001-of-00002", "model-00002-of-00002"], ["a", "b"]]
)
def test_the_weights_may_have_other_names(names, llama):
    folder, dense = llama
    tensors = list(load_file(folder / "model.safetensors").items())
    for index, name in enumerate(names):
        save_file(dict(tensors[index :: len(names)]), folder / f"{name}.safetensors", {"format": "pt"})
    (folder / "model.safetensors").unlink()
    assert error(logits(nybble.from_pretrained(folder)), logits(dense)) < 3e-4


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_quantized_weights_in_a_pickle_are_refused(dtype, tmp_path):
    model = tiny_model("llama")
    model.config.save_pretrained(tmp_path)
    name = "model.layers.1.mlp.up_proj.weight"
    torch.save(model.state_dict() | {name: model.state_dict()[name].to(dtype)}, tmp_path / "pytorch_model.bin")
    with pytest.raises(NotImplementedError, match=name):
        nybble.from_pretrained(tmp_path, quantize=False)


def test_a_misspelled_architecture_does_not_excuse_a_missing_head(tmp_path):
    model = tiny_model("llama")
    folder = write_model(
        tmp_path / "m", model.config, model.model.state_dict(prefix="model."), architectures=["LLaMAForCausalLM"]
    )
    with pytest.raises(ValueError, match="lm_head"):
        nybble.from_pretrained(folder)


def test_a_new_vocabulary_must_be_asked_for(llama):
    with pytest.raises((ValueError, RuntimeError), match="ignore_mismatched_sizes|has the shape"):
        nybble.from_pretrained(llama[0], vocab_size=128)


def test_a_packed_head_is_not_resized_in_part(llama):
    model = nybble.from_pretrained(llama[0], device="cpu")
    model.lm_head = Linear.from_linear(model.lm_head)
    with pytest.raises(NotImplementedError, match="lm_head"):
        model.resize_token_embeddings(128)
    assert model.resize_token_embeddings().num_embeddings == 96
