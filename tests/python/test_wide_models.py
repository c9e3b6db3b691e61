"""Checkpoints with layers of more than 4 bits, and heads that are quantized as they load."""

import pickle

import numpy as np
import pytest
import torch
import transformers
from model_files import MIXTRAL, ROUNDED, rounded, tiny_model, write_model
from support import error
from twins import count, logits

import nybble
from nybble.torch import Linear


def fp8(weights):
    scale = weights.abs().amax(-1, keepdim=True) / 448
    codes = (weights / scale).to(torch.float8_e4m3fn)
    return {".weight": codes, ".weight_scale": scale}, codes.float() * scale


def int8(weights):
    scale = weights.abs().amax(-1, keepdim=True) / 127
    codes = (weights / scale).round().to(torch.int8)
    return {".weight": codes, ".weight_scale": scale}, codes.float() * scale


def write_mixed(model, writers, folder):
    """Each layer goes to the first writer whose text is in its name. Gives the folder, and the same weights dense."""
    model.save_pretrained(folder / "dense", save_original_format=False)
    tensors = {}
    for name, weights in model.state_dict().items():
        writer = next((one for text, one in writers.items() if text in name and weights.ndim > 1), None)
        parts, values = writer(weights) if writer else (None, weights)
        weights.copy_(values)
        stem = name.removesuffix(".weight")
        tensors |= {stem + suffix: part for suffix, part in parts.items()} if parts else {name: weights}
    return write_model(folder / "mixed", model.config, tensors, quantization_config=ROUNDED), model


def test_a_mixed_checkpoint_loads_whole(device, tmp_path):
    writers = {"self_attn": fp8, "lm_head": int8, "gate_up_proj": rounded, "down_proj": int8}
    folder, dense = write_mixed(tiny_model("mixtral", **MIXTRAL), writers, tmp_path)
    model = nybble.from_pretrained(folder, device=device, fuse=True)
    assert count(model) == 7
    assert error(logits(model), logits(dense)) < 3e-4
    again = nybble.from_pretrained(tmp_path / "dense", device=device, fuse=True, head_bits=4)
    again.load_state_dict(model.state_dict())
    assert torch.equal(logits(again), logits(model))


@pytest.mark.filterwarnings("ignore:.*dequantized copy")
@pytest.mark.parametrize("writers", [{"_proj": int8}, {"self_attn": int8, "_proj": rounded}])
def test_8_bit_integers_are_saved_for_both_readers(writers, tmp_path):
    folder, dense = write_mixed(tiny_model("llama"), writers, tmp_path)
    model = nybble.from_pretrained(folder, device="cpu")
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(nybble.from_pretrained(tmp_path / "saved", device="cpu")), logits(model))
    assert error(logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")), logits(dense)) < 1e-5


def test_float_codes_are_saved_only_in_a_state_dict(tmp_path):
    model = nybble.from_pretrained(write_mixed(tiny_model("llama"), {"_proj": fp8}, tmp_path)[0])
    with pytest.raises(NotImplementedError, match="state_dict"):
        model.save_pretrained(tmp_path / "saved")


@pytest.mark.filterwarnings("ignore:.*dequantized copy")
@pytest.mark.parametrize(("bits", "loss"), [(8, 0.01), (4, 0.12)])
@pytest.mark.parametrize("is_tied", [False, True])
def test_a_head_is_quantized_only_on_request(bits, loss, is_tied, device, tmp_path):
    folder, dense = write_mixed(tiny_model("llama", tie_word_embeddings=is_tied), {"_proj": rounded}, tmp_path)
    assert not isinstance(nybble.from_pretrained(folder).lm_head, Linear)
    assert not isinstance(nybble.from_pretrained(folder, head_bits=bits, ignore="lm_head").lm_head, Linear)
    model = nybble.from_pretrained(folder, device=device, head_bits=bits)
    model.tie_weights()
    assert model.lm_head.packed().unpack().code_bits == bits
    assert torch.equal(model.model.embed_tokens.weight.cpu(), dense.model.embed_tokens.weight)
    assert loss / 10 < error(logits(model), logits(dense)) < loss
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(nybble.from_pretrained(tmp_path / "saved", device=device)), logits(model))


@pytest.mark.parametrize(("bits", "k"), [(5, 96), (6, 70), (8, 100), (8, 3)])
@pytest.mark.parametrize("signed", [False, True])
def test_wide_codes_survive_a_state_dict_and_a_pickle(bits, k, signed):
    random, groups = np.random.default_rng(bits), -(-k // 32)
    codes, zeros = (random.integers(0, 256, (5, (count * bits + 7) // 8), np.uint8) for count in (k, groups))
    scales = random.random((5, groups), np.float32)
    arrays = nybble.Arrays(k, codes, scales, group_size=32, zeros=zeros, code_bits=bits, signed_codes=signed)
    matrix = nybble.QuantizedMatrix(arrays)
    with pytest.raises(NotImplementedError, match="wide_arrays"):
        matrix.arrays()
    other = Linear(nybble.quantize(np.ones((5, k), np.float32)))
    other.load_state_dict(Linear(matrix).state_dict())
    for same in (other.packed(), pickle.loads(pickle.dumps(matrix))):
        assert np.array_equal(same.dequantize(np.float32), matrix.dequantize())
