"""Whole models with random weights, as compressed-tensors in groups of 128."""

import json
from pathlib import Path
from typing import Any

import torch
from models import MODELS
from peers import GROUP, Weights
from safetensors.torch import save_file
from torch import Tensor

HEAD = 128
_SETTINGS: dict[str, dict[str, Any]] = {
    "llama-8b": {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": 32,
        "vocab_size": 128256,
    },
    "qwen3-30b-a3b": {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "num_hidden_layers": 48,
        "vocab_size": 151936,
        "norm_topk_prob": True,
    },
}


def settings_of(name: str) -> dict[str, Any]:
    """The config.json of the model in bf16."""
    model = MODELS[name]
    experts = {
        "num_experts": model.experts,
        "num_experts_per_tok": model.choices,
        "moe_intermediate_size": model.intermediate,
    }
    return {
        "dtype": "bfloat16",
        "hidden_size": model.hidden,
        "intermediate_size": model.intermediate,
        "head_dim": HEAD,
        "num_attention_heads": model.queries // HEAD,
        "num_key_value_heads": model.keys // HEAD,
        "max_position_embeddings": 32768,
        **_SETTINGS[name],
        **(experts if model.experts else {}),
    }


def _dense(n: int, k: int, scale: float) -> Tensor:
    return (torch.randn(n, k, device="cuda") * scale).bfloat16()


def _layer(name: str) -> dict[str, Tensor]:
    hidden, queries, keys, intermediate, experts = MODELS[name][:5]
    shapes = {"q": (queries, hidden), "k": (keys, hidden), "v": (keys, hidden), "o": (hidden, queries)}
    shapes = {f"self_attn.{part}": shape for part, shape in shapes.items()}
    for mlp in [f"mlp.experts.{index}" for index in range(experts)] or ["mlp"]:
        shapes |= {
            f"{mlp}.gate": (intermediate, hidden),
            f"{mlp}.up": (intermediate, hidden),
            f"{mlp}.down": (hidden, intermediate),
        }
    norms = {"input_layernorm": hidden, "post_attention_layernorm": hidden}
    tensors = {}
    if experts:
        norms |= {"self_attn.q_norm": HEAD, "self_attn.k_norm": HEAD}
        tensors["mlp.gate.weight"] = _dense(experts, hidden, hidden**-0.5)
    for part, shape in shapes.items():
        w = Weights(*shape)
        tensors[f"{part}_proj.weight_packed"] = w.pairs().view(torch.int32)
        tensors[f"{part}_proj.weight_scale"] = w.scales
        tensors[f"{part}_proj.weight_shape"] = torch.tensor(shape)
    tensors |= {f"{norm}.weight": torch.ones(width, dtype=torch.bfloat16) for norm, width in norms.items()}
    return {key: one.cpu() for key, one in tensors.items()}


def write_model(name: str, folder: Path) -> None:
    """Its layers all have the same numbers, which is quick. Each has its own memory once it is loaded."""
    settings = settings_of(name)
    vocabulary, hidden = settings["vocab_size"], settings["hidden_size"]
    tensors = {
        "model.embed_tokens.weight": _dense(vocabulary, hidden, 1),
        "model.norm.weight": torch.ones(hidden, dtype=torch.bfloat16),
        "lm_head.weight": _dense(vocabulary, hidden, hidden**-0.5),
    }
    save_file(tensors, folder / "ends.safetensors")
    files = dict.fromkeys(tensors, "ends.safetensors")
    layer = _layer(name)
    for index in range(settings["num_hidden_layers"]):
        tensors = {f"model.layers.{index}.{key}": one for key, one in layer.items()}
        save_file(tensors, folder / f"layer-{index}.safetensors")
        files |= dict.fromkeys(tensors, f"layer-{index}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))

    weights = {"type": "int", "num_bits": 4, "symmetric": True, "strategy": "group", "group_size": GROUP}
    settings["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head", r"re:.*mlp\.gate$"],
    }
    (folder / "config.json").write_text(json.dumps(settings))
