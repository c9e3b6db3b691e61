"""GGUF files in `from_pretrained`, beside transformers' own dequantized models."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from support import error
from twins import count, logits

import nybble
from nybble.torch import Experts, Linear

gguf = pytest.importorskip("gguf")

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

HIDDEN, HEADS, KV_HEADS, WIDTH, VOCABULARY, EXPERTS = 64, 4, 2, 16, 96, 4


def write_gguf(path, architecture="llama", is_tied=False, settings=None, **extra):
    """With a mix of types, as llama.cpp chooses for small models."""
    random = np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_name("tiny")
    sizes = {"block_count": 2, "embedding_length": HIDDEN, "feed_forward_length": 768, "context_length": 64}
    sizes |= {"attention.head_count": HEADS, "attention.head_count_kv": KV_HEADS, "vocab_size": VOCABULARY}
    sizes |= {"attention.key_length": WIDTH, "rope.dimension_count": WIDTH}
    if architecture == "qwen3moe":
        sizes |= {"expert_count": EXPERTS, "expert_used_count": 2, "expert_feed_forward_length": 768}
    for key, value in (sizes | (settings or {})).items():
        add_value = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}[type(value)]
        add_value(f"{architecture}.{key}", value)
    writer.add_token_list([str(token) for token in range(VOCABULARY)])
    writer.add_tokenizer_model("gpt2")

    def add(name, kind, *shape, mean=0.0):
        kind = gguf.GGMLQuantizationType[kind]
        weights = random.normal(mean, 0.1, shape).astype(np.float32)
        writer.add_tensor(name, gguf.quantize(weights, kind), raw_dtype=kind)

    add("token_embd.weight", "Q8_0", VOCABULARY, HIDDEN)
    add("output_norm.weight", "F32", HIDDEN, mean=1)
    if not is_tied:
        add("output.weight", "Q5_1", VOCABULARY, HIDDEN)
    for layer in ("blk.0", "blk.1"):
        for part, kind, heads in (("q", "Q5_0", HEADS), ("k", "Q4_0", KV_HEADS), ("v", "Q8_0", KV_HEADS)):
            add(f"{layer}.attn_{part}.weight", kind, heads * WIDTH, HIDDEN)
            if architecture == "qwen2":
                add(f"{layer}.attn_{part}.bias", "F32", heads * WIDTH)
        add(f"{layer}.attn_output.weight", "Q5_0", HIDDEN, HEADS * WIDTH)
        add(f"{layer}.attn_norm.weight", "F32", HIDDEN, mean=1)
        add(f"{layer}.ffn_norm.weight", "F32", HIDDEN, mean=1)
        ending, stack = ("_exps", [EXPERTS]) if architecture == "qwen3moe" else ("", [])
        add(f"{layer}.ffn_gate{ending}.weight", "Q4_0", *stack, 768, HIDDEN)
        add(f"{layer}.ffn_up{ending}.weight", "Q4_0", *stack, 768, HIDDEN)
        add(f"{layer}.ffn_down{ending}.weight", "Q8_0", *stack, HIDDEN, 768)
        if architecture == "gemma2":
            add(f"{layer}.post_attention_norm.weight", "F32", HIDDEN, mean=1)
            add(f"{layer}.post_ffw_norm.weight", "F32", HIDDEN, mean=1)
        if stack:
            add(f"{layer}.ffn_gate_inp.weight", "F32", EXPERTS, HIDDEN)
            add(f"{layer}.attn_q_norm.weight", "F32", WIDTH, mean=1)
            add(f"{layer}.attn_k_norm.weight", "F32", WIDTH, mean=1)
    for name, tensor in extra.items():
        writer.add_tensor(name if "." in name else f"{name}.weight", tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def dequantized_by_transformers(file):
    return transformers.AutoModelForCausalLM.from_pretrained(file.parent, gguf_file=file.name, dtype=torch.float32)


@pytest.mark.parametrize(
    ("architecture", "is_tied", "layers", "experts"),
    [
        ("llama", False, 15, 0),
        ("llama", True, 15, 0),
        ("qwen2", True, 15, 0),
        ("gemma2", True, 15, 0),
        ("qwen3moe", False, 9, 2),
    ],
)
def test_every_matrix_stays_quantized(architecture, is_tied, layers, experts, device, tmp_path):
    file = write_gguf(tmp_path / "model.gguf", architecture, is_tied)
    model = nybble.from_pretrained(tmp_path, gguf_file=file.name, device=device, dtype=torch.float32)
    assert (count(model, Linear), count(model, Experts)) == (layers, experts)
    assert error(logits(model), logits(dequantized_by_transformers(file))) < 3e-4


def test_the_file_may_be_named_alone_and_take_the_usual_options(tmp_path):
    file = write_gguf(tmp_path / "model.gguf")
    with pytest.warns(UserWarning, match="dequantized"):
        model = nybble.from_pretrained(file, device="cpu", fuse=True, ignore=["q_proj"])
    assert error(logits(model), logits(dequantized_by_transformers(file))) < 3e-4
    assert model.generate(torch.tensor([[3, 4]]), max_new_tokens=3, min_new_tokens=3).shape == (1, 5)


def test_llama_3s_factors_divide_the_frequencies(tmp_path):
    factors = np.linspace(1, 8, WIDTH // 2, dtype=np.float32)
    file = write_gguf(tmp_path / "model.gguf", rope_freqs=factors)
    dense = dequantized_by_transformers(file)
    dense.model.rotary_emb.inv_freq /= torch.from_numpy(factors)
    assert error(logits(nybble.from_pretrained(file, device="cpu")), logits(dense)) < 3e-4


SHORT, LONG = np.linspace(1, 3, WIDTH // 2, dtype=np.float32), np.linspace(2, 9, WIDTH // 2, dtype=np.float32)


@pytest.mark.parametrize(
    ("stored", "tensors", "rope"),
    [
        ({"type": "linear", "factor": 8.0}, {}, {"rope_type": "linear", "factor": 8.0}),
        (
            {"type": "yarn", "factor": 4.0, "original_context_length": 16},
            {},
            {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16},
        ),
        *(
            (
                {"attn_factor": 1.25, "original_context_length": length},
                {"rope_factors_short": SHORT, "rope_factors_long": LONG},
                {"rope_type": "longrope", "factor": 1.0, "attention_factor": 1.25}
                | {"short_factor": [*SHORT], "long_factor": [*LONG], "original_max_position_embeddings": length},
            )
            for length in (2, 32)
        ),
    ],
)
def test_the_rope_is_scaled_as_the_file_says(stored, tensors, rope, tmp_path):
    settings = {f"rope.scaling.{key}": value for key, value in stored.items()}
    file = write_gguf(tmp_path / "model.gguf", settings=settings, **tensors)
    dense = dequantized_by_transformers(file)
    unscaled = logits(dense)
    dense.config.rope_parameters |= rope
    dense.model.rotary_emb = type(dense.model.rotary_emb)(dense.config)
    assert (
        error(logits(nybble.from_pretrained(file, device="cpu")), logits(dense)) < 3e-4 < error(unscaled, logits(dense))
    )


def test_a_bias_that_the_config_lacks_is_applied(tmp_path):
    bias = np.linspace(-1, 1, KV_HEADS * WIDTH, dtype=np.float32)
    file = write_gguf(tmp_path / "model.gguf", **{"blk.1.attn_k.bias": bias})
    dense = dequantized_by_transformers(file)
    # llama.cpp interleaves the halves of each head.
    dense.model.layers[1].self_attn.k_proj.bias = torch.nn.Parameter(
        torch.tensor(bias).view(KV_HEADS, -1, 2).mT.flatten()
    )
    assert error(logits(nybble.from_pretrained(file, device="cpu")), logits(dense)) < 3e-4


def test_an_unknown_tensor_is_refused_only_in_a_layer_that_runs(tmp_path):
    norm = np.ones(WIDTH, np.float32)
    with pytest.raises(NotImplementedError, match="attn_q_norm"):
        nybble.from_pretrained(write_gguf(tmp_path / "model.gguf", **{"blk.1.attn_q_norm.weight": norm}))
    with pytest.warns(UserWarning, match="no place"):
        nybble.from_pretrained(write_gguf(tmp_path / "model.gguf", **{"blk.2.attn_q_norm.weight": norm}))


def test_an_adapter_is_applied_beside_the_file_or_from_its_own_folder(tmp_path):
    peft = pytest.importorskip("peft")
    file = write_gguf(tmp_path / "model.gguf")
    assert nybble.from_pretrained(file).name_or_path == str(tmp_path)
    settings = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(dequantized_by_transformers(file), settings).eval()
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    for move in (lambda: None, lambda: shutil.move(file, tmp_path / "adapter")):
        move()
        model = nybble.from_pretrained(tmp_path / "adapter", gguf_file=file.name, device="cpu")
        assert error(logits(model), logits(adapted)) < 3e-4


def test_a_new_head_may_start_at_random(tmp_path):
    file = write_gguf(tmp_path / "model.gguf", is_tied=True)
    with pytest.warns(UserWarning, match="score.weight"):
        model = nybble.from_pretrained(file, auto_class=transformers.AutoModelForSequenceClassification)
    assert count(model, Linear) == 14


def test_a_mistake_in_naming_the_file_is_explained(tmp_path):
    file = write_gguf(tmp_path / "model.gguf")
    with pytest.raises(FileNotFoundError, match="there is no file"):
        nybble.from_pretrained(tmp_path / "other.gguf")
    with pytest.raises(ValueError, match="gguf_file='model.gguf'"):
        nybble.from_pretrained(tmp_path)
    file.write_bytes(file.read_bytes()[:-5000])
    with pytest.raises(ValueError, match="ffn_down"):
        nybble.from_pretrained(file)
