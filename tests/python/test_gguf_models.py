"""GGUF files in `from_pretrained`, beside transformers' own dequantized models."""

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


def write_gguf(path, architecture="llama", is_tied=False, **extra):
    """With a mix of types, as llama.cpp chooses for small models."""
    random = np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_name("tiny")
    sizes = {"block_count": 2, "embedding_length": HIDDEN, "feed_forward_length": 768, "context_length": 64}
    sizes |= {"attention.head_count": HEADS, "attention.head_count_kv": KV_HEADS, "vocab_size": VOCABULARY}
    sizes |= {"attention.key_length": WIDTH, "rope.dimension_count": WIDTH}
    if architecture == "qwen3moe":
        sizes |= {"expert_count": EXPERTS, "expert_used_count": 2, "expert_feed_forward_length": 768}
    for key, size in sizes.items():
        writer.add_uint32(f"{architecture}.{key}", size)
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
        if stack:
            add(f"{layer}.ffn_gate_inp.weight", "F32", EXPERTS, HIDDEN)
            add(f"{layer}.attn_q_norm.weight", "F32", WIDTH, mean=1)
            add(f"{layer}.attn_k_norm.weight", "F32", WIDTH, mean=1)
    for name, tensor in extra.items():
        writer.add_tensor(f"{name}.weight", tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def dequantized_by_transformers(file):
    return transformers.AutoModelForCausalLM.from_pretrained(file.parent, gguf_file=file.name, dtype=torch.float32)


@pytest.mark.parametrize(
    ("architecture", "is_tied", "layers", "experts"),
    [("llama", False, 15, 0), ("llama", True, 15, 0), ("qwen2", True, 15, 0), ("qwen3moe", False, 9, 2)],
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
