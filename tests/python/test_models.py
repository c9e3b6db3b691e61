import copy
import json
import subprocess
import sys
import warnings

import pytest
import torch
import transformers
from model_files import (
    CONFIGS,
    GPT_OSS,
    MIXTRAL,
    QWEN_MOE,
    ROUNDED,
    awq,
    bitsandbytes,
    compressed_tensors,
    gptq,
    mxfp4,
    rounded,
    tiny_model,
    write_model,
    write_quantized,
)
from safetensors.torch import load_file, save_file
from support import error
from twins import TOKENS, count, dequantized, logits

import nybble
from nybble._transformers.choosing import is_head_or_router
from nybble._transformers.probing import is_plain_product
from nybble._transformers.weight_reads import layers_with_read_weights
from nybble.torch import Experts, Linear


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


@pytest.mark.parametrize(("kind", "settings"), [("llama", {}), ("qwen3_moe", QWEN_MOE)])
def test_quantizes_as_the_program_does(kind, settings, tmp_path, monkeypatch):
    tiny_model(kind, **settings).bfloat16().save_pretrained(tmp_path / "16bit")
    subprocess.run([sys.executable, "-m", "nybble", "quantize", "16bit", "--output", "4bit"], check=True, cwd=tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    model = nybble.from_pretrained("~/16bit", device="cpu")
    arrays = model.model.layers[0].self_attn.o_proj.packed().unpack().arrays()
    assert (arrays.group_size, arrays.zeros is not None) == (32, kind == "llama")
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
    with pytest.raises(ValueError, match=r"gate_proj' has the shape \(96, 64\), but the config makes it \(128, 64\)"):
        load_with({})


def test_a_missing_or_misshapen_weight_is_refused_but_a_new_head_is_not(tmp_path):
    dense = tiny_model("llama")
    dense.save_pretrained(tmp_path / "whole")
    classifier = transformers.AutoModelForSequenceClassification
    with pytest.warns(UserWarning, match="'score.weight', are new and random"):
        model = nybble.from_pretrained(tmp_path / "whole", auto_class=classifier, num_labels=3)
    assert (model.score.out_features, count(model)) == (3, 14)
    state = dense.state_dict()
    for number, (name, auto_class) in enumerate([("lm_head.weight", None), ("model.norm.weight", classifier)]):
        folder = write_model(tmp_path / str(number), dense.config, {key: state[key] for key in state if key != name})
        with pytest.raises(ValueError, match=f"lacks 1 of the weights .* '{name}'"):
            nybble.from_pretrained(folder, auto_class=auto_class)
    with pytest.raises(ValueError, match=r"'model.norm.weight' has the shape \(1,\)"):
        nybble.from_pretrained(
            write_model(tmp_path / "short", dense.config, state | {"model.norm.weight": torch.ones(1)})
        )
    state["model.layers.1.mlp.up_proj.weight"][2, 3] = torch.nan
    with pytest.raises(ValueError, match="cannot load model.layers.1.mlp.up_proj: .*finite"):
        nybble.from_pretrained(write_model(tmp_path / "nan", dense.config, state))


def test_a_truncated_file_names_a_layer(tmp_path):
    folder, _ = write_quantized(tiny_model("llama"), awq, tmp_path)
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"model\.layers\.1\."):
        nybble.from_pretrained(folder)


def test_a_bias_that_the_model_lacks_is_kept(tmp_path):
    dense = tiny_model("llama", mlp_bias=True)
    folder, dense = write_quantized(dense, awq, tmp_path)
    model = nybble.from_pretrained(folder, device="cpu", mlp_bias=False)
    assert error(logits(model), logits(dense)) < 3e-4
    with pytest.raises(NotImplementedError, match="for_transformers=False"):
        model.save_pretrained(tmp_path / "saved")
    model.save_pretrained(tmp_path / "saved", for_transformers=False)
    assert torch.equal(logits(nybble.from_pretrained(tmp_path / "saved", device="cpu")), logits(model))


def test_a_tied_head_keeps_4_bit_weights_of_its_own(tmp_path):
    dense = tiny_model("llama")
    tensors = dense.state_dict()
    head, dense.lm_head.weight.data = rounded(tensors.pop("lm_head.weight"))
    tensors |= {f"lm_head{suffix}": part for suffix, part in head.items()}
    folder = write_model(
        tmp_path / "4bit", dense.config, tensors, quantization_config=ROUNDED, tie_word_embeddings=True
    )
    model = nybble.from_pretrained(folder, device="cpu")
    model.tie_weights()
    assert count(model) == 1
    assert error(logits(model), logits(dense)) < 3e-4


def peek(layer):
    return layer.weight.dtype


class Reader(torch.nn.Module):
    def __init__(self):
        super().__init__()
        for name in ("typed", "placed", "called", "biased"):
            self.add_module(name, torch.nn.Linear(4, 4))
        self.row = torch.nn.ModuleList(torch.nn.Linear(4, 4) for _ in range(2))
        self.called.weight.data.zero_()

    def forward(self, x):
        x = x.to(self.placed.weight.device, self.typed.weight.dtype)
        return self.called(x) @ self.row[1].weight + self.biased.bias


class IndirectReader(Reader):
    def forward(self, x):
        return self.placed(x.to(peek(self.called)))


def test_finds_the_weights_that_a_module_reads():
    assert layers_with_read_weights(Reader()) == {"typed", "row.1"}
    assert "0.called" in (found := layers_with_read_weights(torch.nn.Sequential(IndirectReader())))
    assert "0.placed" not in found
    assert layers_with_read_weights(torch.nn.MultiheadAttention(4, 1)) == {"out_proj"}


def test_modules_that_are_kept_in_float32_stay_so(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.LlamaForCausalLM, "_keep_in_fp32_modules", ["down_proj"])
    folder, _ = write_quantized(tiny_model("llama"), awq, tmp_path)
    with pytest.warns(UserWarning, match="2 layers that were dequantized"):
        models = [nybble.from_pretrained(folder, dtype=torch.float16)]
    models += [nybble.from_pretrained(tmp_path / "dense", dtype=dtype) for dtype in (torch.float16, torch.float32)]
    for model in models:
        assert (count(model), model.model.layers[0].mlp.down_proj.weight.dtype) == (12, torch.float32)


def test_a_layer_that_does_more_than_a_product_is_told_apart():
    class Renamed(torch.nn.Linear):
        def forward(self, hidden):
            return hidden @ self.weight.T + self.bias

    class Scaled(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    class Table(torch.nn.Linear):
        def forward(self, x, lookup=False):
            return self.weight[x] if lookup else super().forward(x)

    hooked = torch.nn.Linear(2, 2)
    hooked.register_forward_hook(lambda module, x, y: 2 * y)
    layers = Renamed(2, 2), Scaled(2, 2), Table(2, 2), hooked
    assert [is_plain_product(layer) for layer in layers] == [True, False, False, False]
