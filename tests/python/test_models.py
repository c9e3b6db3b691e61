import copy
import json
import subprocess
import sys
import warnings

import huggingface_hub
import peft
import pytest
import torch
import transformers
from model_files import CONFIGS, awq, bitsandbytes, compressed_tensors, gptq, mxfp4, tiny_model, write_quantized
from safetensors.torch import load_file, save_file
from support import error, matrix_of

import nybble
from nybble._transformers.choosing import is_head_or_router
from nybble.torch import Experts, Linear

TOKENS = torch.arange(3, 23).view(2, 10)
MIXTRAL = {"num_local_experts": 4, "num_experts_per_tok": 2}
QWEN_MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
GPT_OSS = MIXTRAL | {"swiglu_limit": 1.5}


@torch.no_grad()
def logits(model, tokens=TOKENS):
    return model(tokens.to(model.device)).logits


def count(model, kind):
    return sum(isinstance(module, kind) for module in model.modules())


def dequantized(model, dense):
    """`dense` with the weights of the model's 4-bit layers."""
    for name, module in model.named_modules():
        if isinstance(module, Linear):
            twin, weights = dense.get_submodule(name), module.packed().dequantize(torch.float32).cpu()
            twin.weight.data = weights if isinstance(twin, torch.nn.Linear) else weights.T.contiguous()
        if isinstance(module, Experts):
            twin = dense.get_submodule(name)
            for part, stack in module.named_children():
                weights = torch.stack(
                    [stack.packed().expert(i).dequantize(torch.float32).cpu() for i in range(module.num_experts)]
                )
                getattr(twin, part).data = weights.mT.contiguous() if twin.is_transposed else weights
    return dense


@pytest.mark.parametrize(
    ("kind", "settings", "writer", "linears", "experts"),
    [
        ("llama", {}, gptq, 14, 0),
        ("qwen2", {"tie_word_embeddings": True}, awq, 14, 0),
        ("gemma2", {}, compressed_tensors, 14, 0),
        ("mistral", {}, bitsandbytes, 14, 0),
        ("mixtral", MIXTRAL, awq, 8, 2),
        ("qwen3_moe", QWEN_MOE, compressed_tensors, 8, 2),
        ("gpt_oss", GPT_OSS, mxfp4, 0, 2),
    ],
)
def test_checkpoints_give_the_logits_of_their_weights(kind, settings, writer, linears, experts, device, tmp_path):
    folder, dense = write_quantized(tiny_model(kind, **settings), writer, tmp_path)
    model = nybble.from_pretrained(folder, device=device)
    assert type(model) is type(dense)
    assert (count(model, Linear), count(model, Experts)) == (linears, experts)
    assert {name for name, _ in dense.named_modules() if "experts." not in name} <= dict(model.named_modules()).keys()
    assert error(logits(model), logits(dense)) < 3e-4
    wanted = dense.generate(TOKENS[:1], max_new_tokens=4, do_sample=False)
    assert torch.equal(model.generate(TOKENS[:1].to(device), max_new_tokens=4, do_sample=False).cpu(), wanted)
    assert error(logits(nybble.from_pretrained(folder, device=device, fuse=True)), logits(dense)) < 3e-4


@pytest.mark.parametrize(
    ("kind", "settings"), [("llama", {}), ("gpt2", {}), ("mixtral", MIXTRAL), ("gpt_oss", GPT_OSS)]
)
def test_quantizes_while_it_loads(kind, settings, device, tmp_path):
    dense = tiny_model(kind, **settings)
    dense.save_pretrained(tmp_path)
    assert error(logits(nybble.from_pretrained(tmp_path, device=device, quantize=False)), logits(dense)) < 1e-4
    model = nybble.from_pretrained(tmp_path, device=device, quantize={"group_size": 32})
    assert count(model, Linear) >= 8
    assert type(model.lm_head) is torch.nn.Linear
    assert 0.01 < error(logits(model), logits(dense)) < 0.5
    assert error(logits(model), logits(dequantized(model, dense))) < 3e-4


def test_quantizes_as_the_program_does(tmp_path, monkeypatch):
    tiny_model("llama").bfloat16().save_pretrained(tmp_path / "16bit")
    subprocess.run([sys.executable, "-m", "nybble", "quantize", "16bit", "--output", "4bit"], check=True, cwd=tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    model = nybble.from_pretrained("~/16bit", device="cpu")
    arrays = model.model.layers[0].mlp.down_proj.packed().unpack().arrays()
    assert (arrays.group_size, arrays.zeros is not None) == (32, True)
    assert torch.equal(logits(model), logits(nybble.from_pretrained("~/4bit", device="cpu")))
    with pytest.warns(UserWarning, match="'qproj', which is in no module's name"):
        nybble.from_pretrained("~/16bit", device="cpu", ignore=["qproj", "mlp"])


def test_a_router_is_known_by_its_place():
    model = tiny_model("mixtral", **MIXTRAL)
    block = model.model.layers[0].mlp
    block.chooser, block.other = torch.nn.Linear(64, 4), torch.nn.Linear(64, 64)
    block.wrapped = torch.nn.Sequential(torch.nn.Linear(64, 4))
    found = [is_head_or_router(model, f"model.layers.0.mlp.{name}") for name in ("chooser", "wrapped.0", "other")]
    assert found == [True, True, False]


def test_fused_layers_compile_and_copy(device, tmp_path):
    folder, dense = write_quantized(tiny_model("qwen2"), awq, tmp_path)
    model = nybble.from_pretrained(folder, device=device, fuse=True)
    assert [name.split(".", 3)[3] for name, one in model.named_modules() if isinstance(one, Linear)][:4] == [
        "self_attn.o_proj",
        "self_attn.qkv_proj",
        "mlp.gate_up_proj",
        "mlp.down_proj",
    ]
    assert torch.equal(logits(copy.deepcopy(model)), logits(model))
    assert error(logits(torch.compile(model, fullgraph=True, backend="aot_eager")), logits(dense)) < 3e-4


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


def test_k_that_was_padded_to_whole_groups_is_cut_back(tmp_path):
    def padded(n, k):
        tensors, weights = awq(n, -(-k // 32) * 32)
        return tensors, weights[:, :k]

    folder, dense = write_quantized(tiny_model("llama", intermediate_size=72), padded, tmp_path, CONFIGS[awq])
    for ignored in ((), "down_proj"):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* dequantized")
            assert error(logits(nybble.from_pretrained(folder, device="cpu", ignore=ignored)), logits(dense)) < 3e-4


def test_a_rotation_is_refused_even_with_no_4_bit_layer(tmp_path):
    model = tiny_model("llama")
    model.config.quantization_config = CONFIGS[gptq] | {"rotation": "hadamard"}
    model.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="rotat"), pytest.raises(NotImplementedError, match="rotat"):
        nybble.from_pretrained(tmp_path)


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


def test_layers_of_other_kinds(tmp_path):
    sizes = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 1}
    transformers.FalconForCausalLM(transformers.FalconConfig(num_attention_heads=4, **sizes)).save_pretrained(
        tmp_path / "falcon"
    )
    falcon = nybble.from_pretrained(tmp_path / "falcon", auto_class=transformers.FalconForCausalLM, dtype="auto")
    assert count(falcon, Linear) == 4
    t5 = transformers.T5Config(vocab_size=96, d_model=64, d_ff=64, num_layers=1, num_heads=1)
    transformers.T5ForConditionalGeneration(t5).save_pretrained(tmp_path / "t5")
    with pytest.raises(NotImplementedError, match="name that layer in `ignore`"):
        nybble.from_pretrained(tmp_path / "t5", auto_class=transformers.AutoModelForSeq2SeqLM)
    assert (
        count(
            nybble.from_pretrained(tmp_path / "t5", auto_class=transformers.AutoModelForSeq2SeqLM, ignore=".wo"), Linear
        )
        == 14
    )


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


def test_errors_name_their_cause(tmp_path):
    folder, _ = write_quantized(tiny_model("llama"), awq, tmp_path)
    tensors = {name: one.clone() for name, one in load_file(folder / "model.safetensors").items()}

    def load_with(changed):
        save_file(
            {name: one for name, one in (tensors | changed).items() if one is not None}, folder / "model.safetensors"
        )
        nybble.from_pretrained(folder)

    with pytest.warns(UserWarning, match="no place for, such as 'extra'"):
        load_with({"extra": torch.ones(1)})
    with pytest.warns(UserWarning, match="no place for, such as 'model.layers.2.norm.weight'"):
        load_with({"model.layers.2.norm.weight": torch.ones(1), "model.layers.0.self_attn.k_scale": torch.ones(1)})
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        load_with({"model.norm.bias": torch.zeros(64), "model.layers.0.self_attn.prob_output_scale": torch.ones(1)})
    for stray in ("model.layers.0.mlp.act_fn.scales", "model.layers.1.mlp.gelu.divisor", "model.norm.bias"):
        with pytest.raises(NotImplementedError, match=stray):
            load_with({stray: torch.ones(64)})
    with pytest.raises(FileNotFoundError, match="no folder"):
        nybble.from_pretrained(tmp_path / "absent")
    with pytest.raises(ValueError, match="lacks 1 of the weights .* 'model.norm.weight'"):
        load_with({"model.norm.weight": None})
    with pytest.raises(NotImplementedError, match="layers.1.mlp.up_proj"):
        load_with({"model.layers.1.mlp.up_proj.pre_quant_scale": torch.ones(64)})
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | {"intermediate_size": 128})
    )
    with pytest.raises(ValueError, match=r"gate_proj' has the shape \(96, 64\), but config.json makes it \(128, 64\)"):
        load_with({})


def test_a_real_model_writes_sense(tmp_path):
    try:
        original = huggingface_hub.snapshot_download(
            "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors"], ignore_patterns="*/*"
        )
    except OSError as problem:
        pytest.skip(f"the model cannot be downloaded: {problem}")
    subprocess.run(
        [sys.executable, "-m", "nybble", "quantize", original, "--output", tmp_path / "4bit"],
        check=True,
    )
    model = nybble.from_pretrained(tmp_path / "4bit", dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "4bit")
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt").to(model.device)
    answer = model.generate(**prompt, max_new_tokens=12, do_sample=False)
    assert "Paris" in tokenizer.decode(answer[0])
    dense = transformers.AutoModelForCausalLM.from_pretrained(original, dtype=torch.float32)
    assert error(logits(model, answer), logits(dequantized(model, dense), answer)) < 1e-3
