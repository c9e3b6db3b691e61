"""Whole models with random weights, as compressed-tensors, or for gpt-oss as it is published."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from models import MODELS
from peers import GROUP, Weights
from safetensors.torch import save_file
from torch import Tensor

_SETTINGS: dict[str, dict[str, Any]] = {
    "llama-8b": {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": 32,
        "vocab_size": 128256,
        "head_dim": 128,
    },
    "qwen3-30b-a3b": {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "num_hidden_layers": 48,
        "vocab_size": 151936,
        "head_dim": 128,
        "norm_topk_prob": True,
    },
    "gpt-oss-20b": {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "num_hidden_layers": 24,
        "vocab_size": 201088,
        "head_dim": 64,
        "max_position_embeddings": 131072,
    },
}
NAMES = tuple(_SETTINGS)
_E2M1_SPREAD = 2.9  # the root mean square of its levels


def settings_of(name: str) -> dict[str, Any]:
    """The config.json of the model in bf16."""
    model, head = MODELS[name], _SETTINGS[name]["head_dim"]
    experts = {
        "num_local_experts" if model.is_gpt_oss else "num_experts": model.experts,
        "num_experts_per_tok": model.choices,
        "moe_intermediate_size": model.intermediate,
    }
    return {
        "dtype": "bfloat16",
        "hidden_size": model.hidden,
        "intermediate_size": model.intermediate,
        "num_attention_heads": model.queries // head,
        "num_key_value_heads": model.keys // head,
        "max_position_embeddings": 32768,
        **_SETTINGS[name],
        **(experts if model.experts else {}),
    }


def _dense(n: int, k: int, scale: float) -> Tensor:
    return (torch.randn(n, k, device="cuda") * scale).bfloat16()


def _bytes(*shape: int) -> Tensor:
    return torch.randint(256, shape, dtype=torch.uint8, device="cuda")


def _int4(n: int, k: int) -> dict[str, Tensor]:
    w = Weights(n, k)
    return {
        "weight_packed": w.pairs().view(torch.int32),
        "weight_scale": w.scales,
        "weight_shape": torch.tensor([n, k]),
    }


def _int8(n: int, k: int) -> dict[str, Tensor]:
    parts = _int4(n, k)
    return parts | {
        "weight_packed": _bytes(n, k).clamp(min=1).view(torch.int32),
        "weight_scale": parts["weight_scale"] / 16,
    }


def _nvfp4(n: int, k: int) -> dict[str, Tensor]:
    subscales = (128 + 256 * torch.rand(n, k // 16, device="cuda")).to(torch.float8_e4m3fn)
    divisor = torch.tensor([256 * _E2M1_SPREAD * k**0.5])
    return {"weight_packed": _bytes(n, k // 2), "weight_scale": subscales, "weight_global_scale": divisor}


def _fp8(n: int, k: int) -> dict[str, Tensor]:
    return {"weight": _dense(n, k, 64).to(torch.float8_e4m3fn), "weight_scale": torch.full((n, 1), k**-0.5 / 64)}


class _Format(NamedTuple):
    tensors: Callable[[int, int], dict[str, Tensor]]
    name: str  # in compressed-tensors
    weights: dict[str, Any]


_GROUPS = {"type": "int", "strategy": "group", "group_size": GROUP}
FORMATS = {
    "int4": _Format(_int4, "pack-quantized", _GROUPS | {"num_bits": 4}),
    "int8": _Format(_int8, "pack-quantized", _GROUPS | {"num_bits": 8}),
    "nvfp4": _Format(
        _nvfp4, "nvfp4-pack-quantized", {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
    ),
    "fp8": _Format(_fp8, "float-quantized", {"type": "float", "num_bits": 8, "strategy": "channel"}),
}


def _attention_shapes(name: str) -> dict[str, tuple[int, int]]:
    hidden, queries, keys = MODELS[name][:3]
    shapes = {"q": (queries, hidden), "k": (keys, hidden), "v": (keys, hidden), "o": (hidden, queries)}
    return {f"self_attn.{part}_proj": shape for part, shape in shapes.items()}


def _ones(width: int) -> Tensor:
    return torch.ones(width, dtype=torch.bfloat16)


def _layer(name: str, form: _Format) -> dict[str, Tensor]:
    hidden, _, _, intermediate, experts = MODELS[name][:5]
    shapes = _attention_shapes(name)
    for mlp in [f"mlp.experts.{index}" for index in range(experts)] or ["mlp"]:
        shapes |= {
            f"{mlp}.gate_proj": (intermediate, hidden),
            f"{mlp}.up_proj": (intermediate, hidden),
            f"{mlp}.down_proj": (hidden, intermediate),
        }
    tensors = {f"{part}.{key}": one for part, shape in shapes.items() for key, one in form.tensors(*shape).items()}
    if experts:
        tensors |= {f"self_attn.{part}_norm.weight": _ones(_SETTINGS[name]["head_dim"]) for part in "qk"}
        tensors["mlp.gate.weight"] = _dense(experts, hidden, hidden**-0.5)
    return tensors


def _gpt_oss_layer(name: str) -> dict[str, Tensor]:
    hidden, queries, _, intermediate, experts = MODELS[name][:5]
    tensors = {"self_attn.sinks": _ones(queries // _SETTINGS[name]["head_dim"])}
    for part, (n, k) in (_attention_shapes(name) | {"mlp.router": (experts, hidden)}).items():
        tensors |= {f"{part}.weight": _dense(n, k, k**-0.5), f"{part}.bias": _dense(1, n, 0.01)[0]}
    for part, (n, k) in {"gate_up": (2 * intermediate, hidden), "down": (hidden, intermediate)}.items():
        exponent = 127 - round(math.log2(_E2M1_SPREAD * k**0.5))
        tensors[f"mlp.experts.{part}_proj_blocks"] = _bytes(experts, n, k // 32, 16)
        tensors[f"mlp.experts.{part}_proj_scales"] = exponent - _bytes(experts, n, k // 32) % 2
        tensors[f"mlp.experts.{part}_proj_bias"] = _dense(experts, n, 0.01)
    return tensors


def write_model(name: str, folder: Path, format_name: str = "int4") -> None:
    """Its layers all have the same numbers, which is quick. Each has its own memory once it is loaded."""
    settings, form, is_gpt_oss = settings_of(name), FORMATS[format_name], MODELS[name].is_gpt_oss
    vocabulary, hidden = settings["vocab_size"], settings["hidden_size"]
    tensors = {
        "model.embed_tokens.weight": _dense(vocabulary, hidden, 1),
        "model.norm.weight": _ones(hidden),
        "lm_head.weight": _dense(vocabulary, hidden, hidden**-0.5),
    }
    save_file(tensors, folder / "ends.safetensors")
    files = dict.fromkeys(tensors, "ends.safetensors")
    layer = {key: one.cpu() for key, one in (_gpt_oss_layer(name) if is_gpt_oss else _layer(name, form)).items()}
    layer |= {f"{norm}_layernorm.weight": _ones(hidden) for norm in ("input", "post_attention")}
    for index in range(settings["num_hidden_layers"]):
        tensors = {f"model.layers.{index}.{key}": one for key, one in layer.items()}
        save_file(tensors, folder / f"layer-{index}.safetensors")
        files |= dict.fromkeys(tensors, f"layer-{index}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))

    compressed = {
        "quant_method": "compressed-tensors",
        "format": form.name,
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": form.weights | {"symmetric": True}}},
        "ignore": ["lm_head", r"re:.*mlp\.gate$"],
    }
    settings["quantization_config"] = {"quant_method": "mxfp4"} if is_gpt_oss else compressed
    (folder / "config.json").write_text(json.dumps(settings))
