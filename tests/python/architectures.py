"""A tiny random model of any causal architecture, made by shrinking its default config."""

import re

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

CAUSAL = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
LAYERS = 4
TOKENS = torch.arange(3, 21).view(2, 9)
_DEPTHS = re.compile(r"depth|(\w+_)?(n|num)_(\w+_)?(layers?|blocks)|(en|de)coder_layers")

# The most that a setting may be, by the first pattern that matches its whole name.
_LIMITS = {
    r"\w*vocab\w*": 320,
    r"codebook_size": 256,
    r"\w*token_(id|index)": 2,
    r"num_experts_per_tok(en)?|moe_k|moe_topk|top_k_experts": 2,
    r"\w*num_experts|num_local_experts|n_routed_experts": 16,
    r"n_groups?|topk_group|num_expert_group|o_groups": 1,
    r"\w*heads?": 4,
    r"rotary_dim": 16,
    r"qk_head_dim": 64,
    r"\w*head_?(dim|size)|d_head|dim_head|d_kv|kv_channels|\w*_lora_rank": 32,
    r"\w*(moe|expert)\w*_size": 96,
    r"\w*intermediate_size\w*|\w*ffn_(dim|hidden_size)|d_ff|dff|dim_ff|d_inner|mlp_dim": 192,
    r"\w*hidden_size\w*|d_model|n_embd|\w*emb\w*_(dim|size)|lru_width|\w*(in|out)put_(dim|size)": 128,
    r"max_position_embeddings|n_positions|max_seq_len|\w*max_length": 256,
    r"\w*state_size|mamba_d_state|\w*chunk_size": 16,
}

# What the shrinking leaves inconsistent, and the parts that a default config leaves out.
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 64}
_EXPERTS = {"n_routed_experts": 16, "n_shared_experts": 1, "num_experts_per_tok": 2}
_ATTENTION = ["sliding_attention", "full_attention"] * 2
_GEMMA4 = {"layer_types": _ATTENTION, "num_kv_shared_layers": 0}
_GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 16, "top_k_experts": 2, "moe_intermediate_size": 96}
_QWEN4 = {"index_n_heads": 4, "index_kv_heads": 1, "index_head_dim": 32}
_SETTINGS = {
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"hidden_size": 128}},
    "deepseek_v2": _EXPERTS,
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "dots1": _EXPERTS,
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 256},
    "gemma3n_text": _GEMMA4,
    "gemma4": {"text_config": _GEMMA4},
    "gemma4_text": _GEMMA4 | _GEMMA4_EXPERTS,
    "gemma4_unified": {"text_config": _GEMMA4},
    "gemma4_unified_text": _GEMMA4,
    "granitemoehybrid": _MAMBA,
    "hunyuan_v1_dense": {"head_dim": 32},
    "hunyuan_v1_moe": {"head_dim": 32, "num_experts": 16, "moe_topk": 2},
    "kolibri1_1": {"index_layers": []},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"head_dim": 64},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "ministral": {"head_dim": 32},
    "nemotron": {"num_key_value_heads": 4},
    "qwen4_exp": {"text_config": _QWEN4},
    "qwen4_exp_text": _QWEN4,
    "reformer": {"is_decoder": True, "axial_pos_embds": False},
    "xlnet": {"d_head": 32},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["mamba", "hybrid"] * 2, "attention_hidden_size": 256},
    "zamba2": {"attention_hidden_size": 256, "attention_head_dim": 64, "mamba_headdim": 64},
}


def _shrink(settings):
    depths = {value for name, value in settings.items() if _DEPTHS.fullmatch(str(name)) and type(value) is int}
    small = {}
    for name, value in settings.items():
        limit = next((limit for pattern, limit in _LIMITS.items() if re.fullmatch(pattern, str(name))), None)
        limit = LAYERS if _DEPTHS.fullmatch(str(name)) else limit
        if name == "per_layer_config" and value:
            value = {layer: _shrink(one) for layer, one in value.items() if int(layer) < LAYERS}
        elif isinstance(value, dict):
            value = _shrink(value)
        elif isinstance(value, list):
            value = value[:LAYERS] if len(value) in depths else value
            value = [min(one, limit) if limit and type(one) is int else one for one in value]
        elif limit and type(value) is int:
            value = min(value, limit)
        small[name] = value
    return small


def _overlay(settings, changes):
    return settings | {
        name: _overlay(settings.get(name) or {}, one) if isinstance(one, dict) else one for name, one in changes.items()
    }


def tiny_architecture(kind):
    default = transformers.AutoConfig.for_model(kind)
    config = type(default).from_dict(_overlay(_shrink(default.to_dict()), _SETTINGS.get(kind, {})))
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if size > 50e6:
        raise ValueError(f"it still has {size} parameters")
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval().requires_grad_(False)
    # A model's own start leaves some matrices zero, and makes others too small to show in the logits.
    for weight in model.parameters():
        if weight.ndim in (2, 3) and weight.is_floating_point():
            weight.normal_(std=max(weight.shape[-1], 32) ** -0.5)
    return model


@torch.no_grad()
def logits(model):
    torch.manual_seed(0)  # Reformer hashes at random
    return model(TOKENS, use_cache=False).logits
