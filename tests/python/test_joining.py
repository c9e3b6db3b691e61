"""Layers that were joined by default behave as if they were not."""

import copy
import functools
import gc
import pickle
import weakref
from unittest import mock

import peft
import pytest
import torch
from model_files import awq, bitsandbytes, compressed_tensors, gptq, tiny_model, write_quantized
from support import error
from transformers.models.qwen2 import modeling_qwen2
from twins import TOKENS, logits

import nybble
from nybble._transformers.joining import join_layers


def count_joined(model):
    return sum(getattr(module, "_joint", None) is not None for module in model.modules())


def load_both(folder, device, writer=awq, kind="qwen2"):
    quantized = write_quantized(tiny_model(kind), writer, folder)[0]
    joined = nybble.from_pretrained(quantized, device=device)
    if device == "cpu":
        join_layers(joined)
    return joined, nybble.from_pretrained(quantized, device=device, fuse=False)


@pytest.mark.parametrize(("writer", "layers"), [(awq, 10), (compressed_tensors, 10), (bitsandbytes, 10), (gptq, 0)])
def test_same_names_logits_and_state(writer, layers, device, tmp_path):
    joined, apart = load_both(tmp_path, device, writer)
    assert error(before := logits(joined), logits(apart)) < 2e-4
    assert [name for name, _ in joined.named_modules()] == [name for name, _ in apart.named_modules()]
    assert joined.num_parameters() == apart.num_parameters()
    assert joined.get_memory_footprint() == pytest.approx(apart.get_memory_footprint(), 0.2)
    joined.to(device).float()
    ours, theirs = joined.state_dict(), apart.state_dict()
    assert list(ours) == list(theirs)
    assert all(ours[name].dtype == one.dtype and torch.equal(ours[name], one) for name, one in theirs.items())
    for model in (joined, copy.deepcopy(joined), pickle.loads(pickle.dumps(joined))):
        assert count_joined(model) == layers
        assert torch.equal(logits(model), before)
    joined.load_state_dict(theirs)
    assert count_joined(joined) == 0
    assert torch.equal(logits(joined), logits(apart))


def adapted(model):
    torch.manual_seed(0)
    return logits(
        peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj", "up_proj"], init_lora_weights=False))
    )


def hooked(model):
    model.model.layers[0].mlp.act_fn.register_forward_hook(lambda *given: given[2] * 2)
    model.model.layers[1].self_attn.k_proj.register_forward_pre_hook(lambda _, x: -x[0])
    return logits(model)


def rearranged(model):
    attention, mlp = model.model.layers[0].self_attn, model.model.layers[1].mlp
    attention.k_proj, attention.v_proj = attention.v_proj, attention.k_proj
    model.model.layers[0].mlp.act_fn = torch.nn.ReLU()
    mlp.up_proj = torch.nn.Sequential(mlp.up_proj, torch.nn.Tanh())
    model.model.layers[1].self_attn.q_proj.bias.data += 1
    model.model.layers[1].self_attn.q_proj.weight = attention.q_proj.weight
    return logits(model)


@torch.inference_mode()
def called_directly(model):
    layer, x = model.model.layers[0], torch.ones(3, 64, device=model.device)
    return torch.cat([one(x.mul_(2)) for one in (layer.self_attn.q_proj, layer.self_attn.k_proj, layer.mlp.up_proj)], 1)


def wrapped(model):
    for module in (model.model.layers[0].self_attn, model.model.layers[1].mlp.up_proj):
        module.forward = functools.partial(module.forward)
    torch.nn.utils.parametrize.register_parametrization(model.model.layers[1].self_attn.q_proj, "bias", torch.nn.Tanh())
    logits(model)
    return adapted(model)


def patched(model):
    theirs = modeling_qwen2.Qwen2MLP.forward
    with mock.patch.object(modeling_qwen2.Qwen2MLP, "forward", lambda mlp, x: theirs(mlp, x) / 2):
        return logits(model)


def trained(model):
    model.train().gradient_checkpointing_enable()
    return gradient(model)


def gradient(model, run=None):
    tokens, bias = TOKENS.to(model.device), model.model.layers[0].self_attn.v_proj.bias.requires_grad_()
    return torch.autograd.grad((model if run is None else run)(tokens, labels=tokens, use_cache=False).loss, bias)[0]


def compiled(model):
    torch.compiler.reset()
    return torch.compile(model, fullgraph=True, backend="aot_eager")


def compiled_gradient(model):
    return gradient(model, compiled(model))


@torch.no_grad()
def exported(model):
    given = (TOKENS.to(model.device),), {"use_cache": False}
    return torch.export.export(model, *given).module()(*given[0], **given[1]).logits


USES = {
    **{use.__name__: use for use in (adapted, hooked, rearranged, called_directly, wrapped, patched)},
    **{use.__name__: use for use in (gradient, trained, compiled_gradient, exported)},
    "compiled": lambda model: logits(compiled(model)),
    "copied": lambda model: logits(copy.deepcopy(model)),
    "pickled": lambda model: logits(pickle.loads(pickle.dumps(model))),
    "moved": lambda model: logits(model.cpu()),
    "dequantized": lambda model: model.model.layers[1].mlp.up_proj.dequantize(),
}


@pytest.mark.parametrize("use", USES)
def test_any_use_gives_what_it_would_have(use, device, tmp_path):
    joined, apart = load_both(tmp_path, device)
    assert error(USES[use](joined), USES[use](apart)) < 3e-4


def test_memory_goes_with_the_model(device, tmp_path):
    model = load_both(tmp_path, device)[0]
    logits(model)
    gc.collect()
    blob = weakref.ref(model.model.layers[0].self_attn.q_proj._joint.layer.weight)
    gc.disable()
    try:
        del model
        assert blob() is None
    finally:
        gc.enable()
