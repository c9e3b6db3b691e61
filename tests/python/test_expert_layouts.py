"""Experts as each quantizer publishes them, and what MLX changes."""

import pickle
import re

import pytest
import torch
from model_files import GPT_OSS, MIXTRAL, QWEN_MOE, ROUNDED, rounded, tiny_model, write_model
from support import SQUARED_RELU, error
from twins import TOKENS, count, dequantized, logits

import nybble
from nybble.torch import Experts

pytestmark = pytest.mark.filterwarnings("ignore:.*dequantized")

NEMOTRON = {"layers_block_type": ["attention", "moe"], "n_routed_experts": 4, "moe_intermediate_size": 64}
NEMOTRON |= {"num_experts_per_tok": 2, "moe_shared_expert_intermediate_size": 64, "n_group": 1, "topk_group": 1}
LLAMA4 = MIXTRAL | {"intermediate_size_mlp": 96}
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def mlx(weights):
    tensors, weights = rounded(weights)
    scales = tensors[".weight_scale"]
    return {".weight": tensors[".weight_packed"].view(torch.uint32), ".scales": scales, ".biases": -8 * scales}, weights


def publish(model, pattern, parts, writer=rounded):
    """The model's tensors, with its experts as `pattern` names them. It gets their rounded weights."""
    tensors = model.state_dict()
    for block, module in model.named_modules():
        if not block.endswith(".experts"):
            continue
        stacks = dict(module.named_parameters(recurse=False))
        is_transposed = getattr(module, "is_transposed", "Llama4" in type(module).__name__)
        for name, stack in stacks.items():
            del tensors[f"{block}.{name}"]
            stack = stack.data.mT if is_transposed and stack.ndim == 3 else stack.data
            names = parts[-1:] if name.startswith("down") else parts[:-1]
            is_interleaved = not getattr(module, "is_concatenated", True)
            pieces = (
                [stack[:, i :: len(names)] for i in range(len(names))] if is_interleaved else stack.chunk(len(names), 1)
            )
            for part, piece in zip(names, pieces, strict=True):
                for expert, one in enumerate(piece if "{expert}" in pattern else [piece]):
                    stem = block.removesuffix("experts") + pattern.format(part=part, expert=expert)
                    saved, values = ({".bias": one}, one) if name.endswith("bias") else writer(one)
                    one.copy_(values)
                    tensors |= {stem + suffix: tensor for suffix, tensor in saved.items()}
    return tensors


LAYOUTS = [
    ("mixtral", MIXTRAL, "experts.{expert}.{part}", PROJECTIONS),
    ("qwen3_moe", QWEN_MOE | {"num_experts": 12}, "experts.{expert}.{part}", ("w1", "w3", "w2")),
    ("qwen3_moe", QWEN_MOE, "experts.{expert}.{part}", ("gate_up_proj", "down_proj")),
    ("qwen3_moe", QWEN_MOE, "switch_mlp.{part}", PROJECTIONS),
    ("qwen3_moe", QWEN_MOE, "experts.{part}", ("gate_up_proj", "down_proj")),
    ("gpt_oss", GPT_OSS, "experts.{expert}.{part}", PROJECTIONS),
    ("gpt_oss", GPT_OSS, "experts.{part}s.{expert}", ("gate_up_proj", "down_proj")),
    ("gpt_oss", GPT_OSS, "experts.{part}", PROJECTIONS),
    ("llama4_text", LLAMA4, "experts.{expert}.{part}", PROJECTIONS),
    ("nemotron_h", NEMOTRON, "experts.{expert}.{part}", ("up_proj", "down_proj")),
    ("nemotron_h", NEMOTRON, "switch_mlp.{part}", ("fc1", "fc2")),
]


@pytest.mark.parametrize(("kind", "settings", "pattern", "parts"), LAYOUTS)
def test_layouts(kind, settings, pattern, parts, device, tmp_path):
    dense = tiny_model(kind, **settings)
    folder = write_model(tmp_path / "4bit", dense.config, publish(dense, pattern, parts), quantization_config=ROUNDED)
    model = nybble.from_pretrained(folder, device=device)
    assert count(model, Experts) > 0
    assert error(logits(model), logits(dense)) < 3e-4
    ordinary = nybble.from_pretrained(folder, device=device, ignore=["experts"])
    assert count(ordinary) == 0
    assert error(logits(ordinary), logits(dense)) < 1e-5

    in_16_bits = publish(dense, pattern, parts, lambda weights: ({".weight": weights}, weights))
    model = nybble.from_pretrained(write_model(tmp_path / "16bit", dense.config, in_16_bits), device=device)
    assert count(model, Experts) > 0
    assert error(logits(model), logits(dequantized(model, dense))) < 3e-4


@pytest.mark.parametrize(("kind", "settings"), [("llama4_text", LLAMA4), ("nemotron_h", NEMOTRON)])
def test_experts_of_other_kinds_compile_and_copy(kind, settings, device, tmp_path):
    tiny_model(kind, **settings).save_pretrained(tmp_path)
    model = nybble.from_pretrained(tmp_path, device=device)
    assert torch.equal(logits(pickle.loads(pickle.dumps(model))), logits(model))
    block = next(one for one in model.modules() if isinstance(getattr(one, "experts", None), Experts))
    x = torch.randn(1, 5, 64, device=device, requires_grad=True)
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")(x)[0]
    assert error(compiled, block(x)[0]) < 1e-6
    assert error(*(torch.autograd.grad(y.sin().sum(), x)[0] for y in (compiled, block(x)[0]))) < 1e-5


# The kernels lack Mish, so that runs as the model's code.
@pytest.mark.parametrize(
    ("kind", "settings", "gate"),
    [
        ("nemotron_h", NEMOTRON, SQUARED_RELU),
        ("nemotron_h", NEMOTRON | {"mlp_hidden_act": "gelu"}, nybble.Gate(rows="ungated", activation="gelu")),
        ("nemotron_h", NEMOTRON | {"mlp_hidden_act": "mish"}, None),
        ("llama4_text", LLAMA4 | {"num_experts_per_tok": 1}, nybble.Gate()),
        ("llama4_text", LLAMA4 | {"num_experts_per_tok": 2}, nybble.Gate()),
        ("llama4_text", LLAMA4 | {"num_experts_per_tok": 2, "hidden_act": "mish"}, None),
    ],
)
def test_experts_of_other_kinds_take_each_token_once(kind, settings, gate, device, tmp_path):
    dense = tiny_model(kind, **settings)
    dense.save_pretrained(tmp_path)
    model = nybble.from_pretrained(tmp_path, device=device)
    experts, rows = next(one for one in model.modules() if isinstance(one, Experts)), []
    assert experts.get_submodule("up_proj" if kind == "nemotron_h" else "gate_up_proj").gate == gate
    experts.register_forward_pre_hook(lambda _, given: rows.append(len(given[0])))
    assert error(logits(model), logits(dequantized(model, dense))) < 3e-4
    assert rows == [TOKENS.numel()]


def test_a_stack_whose_groups_run_along_its_outputs_is_dequantized(tmp_path):
    dense = tiny_model("gpt_oss", **GPT_OSS | {"intermediate_size": 64})
    tensors = dense.state_dict()
    for name in [name for name in tensors if name.endswith("_proj")]:
        parts, dense.get_parameter(name).data = rounded(tensors.pop(name))
        tensors |= {name + suffix: part for suffix, part in parts.items()}
    with pytest.warns(UserWarning, match="4 layers that were dequantized"):
        model = nybble.from_pretrained(
            write_model(tmp_path / "4bit", dense.config, tensors, quantization_config=ROUNDED)
        )
    assert error(logits(model), logits(dense)) < 1e-4


@pytest.mark.parametrize("parts", [PROJECTIONS, ("w1", "w3", "w2")])
@pytest.mark.parametrize(("lost", "cause"), [(r"1\.(up_proj|w3)", r"lacks .*experts\.1\."), (r"3\.", r"shape \(3, ")])
def test_a_missing_expert_is_named(parts, lost, cause, tmp_path):
    dense = tiny_model("qwen3_moe", **QWEN_MOE)
    tensors = publish(dense, "experts.{expert}.{part}", parts)
    kept = {name: one for name, one in tensors.items() if not re.search(rf"layers\.1\.mlp\.experts\.{lost}", name)}
    with pytest.raises(ValueError, match=cause):
        nybble.from_pretrained(write_model(tmp_path / "4bit", dense.config, kept, quantization_config=ROUNDED))


def as_mlx(model, folder, prefix="", adds_one=False):
    tensors = {}
    for name, tensor in publish(model, "switch_mlp.{part}", PROJECTIONS, mlx).items():
        if name.endswith(("_proj.weight", "embed_tokens.weight", "mlp.gate.weight")) and tensor.is_floating_point():
            parts, values = mlx(tensor)
            tensor.copy_(values)
            tensors |= {prefix + name.removesuffix(".weight") + suffix: part for suffix, part in parts.items()}
        elif "conv1d.weight" in name:
            tensors[prefix + name] = tensor.mT
        else:
            is_shifted = adds_one and name.endswith("norm.weight") and "linear_attn" not in name
            tensors[prefix + name] = tensor + 1 if is_shifted else tensor
    settings = {"group_size": 32, "bits": 4, "mode": "affine"}
    return write_model(folder, model.config, tensors, "mlx", quantization=settings, quantization_config=settings)


LINEAR_ATTENTION = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
LINEAR_ATTENTION |= {"linear_num_value_heads": 4, "linear_key_head_dim": 32, "linear_value_head_dim": 32}


@pytest.mark.parametrize(
    ("kind", "settings", "changes"),
    [
        ("qwen3_moe", QWEN_MOE, {}),
        ("gemma2", {}, {}),
        ("qwen3_next", QWEN_MOE | LINEAR_ATTENTION, {"adds_one": True}),
        ("qwen3_5_text", LINEAR_ATTENTION, {"adds_one": True, "prefix": "language_model."}),
    ],
)
def test_what_mlx_changes_is_undone(kind, settings, changes, tmp_path):
    dense = tiny_model(kind, tie_word_embeddings=False, **settings)
    model = nybble.from_pretrained(as_mlx(dense, tmp_path / "mlx", **changes), device="cpu")
    assert count(model) > 0
    assert error(logits(model), logits(dense)) < 3e-4


def test_norms_that_mlx_may_have_shifted_are_refused(tmp_path):
    with pytest.raises(NotImplementedError, match="MLX may have added 1 to 'model.layers.0.input_layernorm.weight'"):
        nybble.from_pretrained(as_mlx(tiny_model("vaultgemma"), tmp_path / "mlx"))
