"""A tiny random model of any causal, vision-language or encoder-decoder architecture: its default config, shrunk."""

import functools
import re

import pytest
import torch
import transformers
from model_inputs import FRAMES, GRID, IMAGE, IMAGE_TOKEN, PATCH, TOKENS, inputs_for, name_placeholder
from packaging.version import Version
from transformers.models.auto import modeling_auto

_CLASSES = {
    "AutoModelForCausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForImageTextToText": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    "AutoModelForSpeechSeq2Seq": modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    "AutoModelForSeq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "AutoModel": {"clip": "CLIPModel", "siglip": "SiglipModel"},
}


def _distinct_architectures():
    """A causal class that is listed again comes twice, since only the second time does it get an image or a sound."""
    pairs = {}
    for auto_class_name, classes in _CLASSES.items():
        # Of the kinds that share a class, the one that it is named after comes first.
        for kind in sorted(classes, key=lambda kind: not classes[kind].lower().startswith(kind.replace("_", ""))):
            pairs.setdefault((classes[kind], auto_class_name == "AutoModelForCausalLM"), (auto_class_name, kind))
    return sorted(pairs.values())


ARCHITECTURES = _distinct_architectures()
CAUSAL = sorted(_CLASSES["AutoModelForCausalLM"])
LAYERS = 4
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

# The same for a model that has an encoder. These come first.
_ENCODER_LIMITS = {
    r"image_token_(id|index)": IMAGE_TOKEN,
    r"image_size|resolution": IMAGE,
    r"patch_size": PATCH,
    r"patch_embed_hidden_size|patch_dim": 3 * PATCH * PATCH,
    r"num_patches|num_position_embeddings": GRID * GRID,
    r"mm_tokens_per_image|num_query_tokens|latent_query_num|resampler_n(um)?_latents": 16,
    r"max_source_positions": FRAMES // 2,
    r"layers|\w+_(en|de)coder_layers|resampler_depth": LAYERS,
    r"\w+_ind(ices|exes)|(cross_attention|spatial_target)_layers|(vision_feature|word_\w+)_layer": LAYERS - 1,
    r"insert_layer_id|num_stacked_frames": 1,
    r"pooling_kernel_size": 2,
    r"\w*projection_(size|dim)|\w*hidden_dim\w*": 128,
    r"(output_proj|adapter_in|adapter_out|share_expert|conv|codebook)_dims?": 128,
    r"\w+_channels|upsample_(groups|initial_channel)": 128,
    r"\w+coder_position_embeddings|num_embeddings": 256,
    r"attention_window": 8,
    r"num_filters": 2,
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


def _text(**settings):
    return {"text_config": settings}


def _mrope(*sections, **settings):
    return _text(rope_parameters={"mrope_section": list(sections)}, **settings)


_SPARSE = {"mlp_layer_types": ["dense", "sparse"] * 2}
_ONE_TILE = {"image_grid_pinpoints": [[IMAGE, IMAGE]]}
_VQ = {"channel_multiplier": [1, 1], "base_channels": 32}
_ENCODER_SETTINGS = {
    **dict.fromkeys(["glm46v", "glm4v", "glm_ocr", "glmga", "cosmos3_edge"], _mrope(4, 6, 6)),
    **dict.fromkeys(["qwen2_vl", "qwen2_5_vl", "qwen2_5_omni_thinker", "paddleocr_vl"], _mrope(4, 6, 6)),
    **dict.fromkeys(["llava_next", "llava_next_video", "llava_onevision"], _ONE_TILE),
    **dict.fromkeys(["muse_glimmer", "muse_spark"], {"out_hidden_size": 512}),
    **dict.fromkeys(["glmasr", "voxtral"], {"audio_config": {"intermediate_size": 512}}),
    "apertus1p5": {
        "image_token_offset": 32,
        "audio_token_offset": 160,
        "vision_config": _VQ | {"codebook_size": 128},
        "audio_config": {"codebook_size": 128},
    },
    "aria": {"projector_patch_to_query_dict": {GRID * GRID: 16}},
    "chameleon": {"vocabulary_map": {"<image>": IMAGE_TOKEN}, "vq_config": _VQ},
    "cohere_compass": _text(
        rope_parameters={"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 6, 4]}}
    ),
    "deepseek_ocr2": _text(**_EXPERTS, **_SPARSE),
    "diffusion_gemma": _text(**_GEMMA4, **_GEMMA4_EXPERTS),
    "dots3_note": _text(head_dim=64),
    "emu3": {"vocabulary_map": {"<image>": IMAGE_TOKEN}, "vq_config": _VQ},
    "ernie4_5_vl_moe": _mrope(6, 6, 4),
    "fun_asr_nano": {"adaptor_config": {"intermediate_size": 32}},
    "gemma4": _text(**_GEMMA4_EXPERTS),
    "gemma4_unified": {"vision_config": {"pooling_kernel_size": 1, "model_patch_size": PATCH}},
    "glm4v_moe": _mrope(2, 3, 3),
    "granite4_vision": _ONE_TILE | {"downsample_rate": "1/2", "deepstack_layer_map": [[-1, 0]]},
    "hunyuan_vl": _mrope(4, 4, 4, 4, head_dim=32),
    "hy_v4_vl": _mrope(6, 5, 5),
    "inkling2_loop": _text(n_layers_per_attn_res_block=2, loop_layer_index_start=2, loop_layer_index_end=4),
    "instructblipvideo": {"video_token_index": IMAGE_TOKEN},
    "janus": {"vq_config": _VQ},
    "llama4": {"vision_config": {"intermediate_size": 512}},
    "mistral4": {"head_dim": 64},
    "mllama": {"vision_config": {"intermediate_layers_indices": [1], "vision_output_dim": 256}},
    "moonshine_streaming": {"num_key_value_heads": 4},
    "ovis2_5": {"image_start_token_id": int(TOKENS[0, -1]), "image_end_token_id": int(TOKENS[1, 0])},
    "qwen4_exp": _text(
        indexer_n_heads=4, indexer_kv_heads=1, indexer_head_dim=32, indexer_budget=64, indexer_compress_ratio=4
    ),
    "step3p7": _text(sliding_window=16),
    "vibevoice_asr": {"acoustic_tokenizer_chunk_size": 3200},
    "vipllava": {"vision_feature_layers": [-2, -3]},
}
_WITHOUT_DEFAULT_TOWER = {"diffusion_gemma", "gemma4", "gemma4_unified"}


def _shrink(settings, limits):
    depths = {value for name, value in settings.items() if _DEPTHS.fullmatch(str(name)) and type(value) is int}
    small = {}
    for name, value in settings.items():
        limit = next((limit for pattern, limit in limits.items() if re.fullmatch(pattern, str(name))), None)
        limit = LAYERS if _DEPTHS.fullmatch(str(name)) else limit
        if name == "per_layer_config" and value:
            value = {layer: _shrink(one, limits) for layer, one in value.items() if int(layer) < LAYERS}
        elif isinstance(value, dict):
            value = _shrink(value, limits)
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


def _shrunk(default, limits, *changes):
    return type(default).from_dict(functools.reduce(_overlay, changes, _shrink(default.to_dict(), limits)))


def _tiny_config(kind, auto_class_name):
    if auto_class_name == "AutoModelForCausalLM":
        return _shrunk(transformers.AutoConfig.for_model(kind), _LIMITS, _SETTINGS.get(kind, {}))
    tower = {"vision_config": {}} if kind in _WITHOUT_DEFAULT_TOWER else {}
    default = transformers.AutoConfig.for_model(kind, **tower)
    config = _shrunk(default, _ENCODER_LIMITS | _LIMITS, _SETTINGS.get(kind, {}), _ENCODER_SETTINGS.get(kind, {}))
    name_placeholder(config, getattr(transformers, _CLASSES[auto_class_name][kind]))
    return config


def tiny_architecture(kind, auto_class_name="AutoModelForCausalLM"):
    auto_class, config = getattr(transformers, auto_class_name), _tiny_config(kind, auto_class_name)
    with torch.device("meta"):
        size = auto_class.from_config(config).num_parameters()
    if size > 50e6:
        raise ValueError(f"it still has {size} parameters")
    model = auto_class.from_config(config, dtype=torch.float32).eval().requires_grad_(False)
    # A model's own start leaves some matrices zero, and makes others too small to show in the logits.
    for name, weight in model.named_parameters():
        if name in (model._keys_to_ignore_on_save or ()):
            continue
        if weight.ndim in (2, 3) and weight.is_floating_point():
            weight.normal_(std=max(weight.shape[-1], 32) ** -0.5)
        elif weight.ndim > 3 and name.endswith("weight"):
            weight.normal_(std=weight[0].numel() ** -0.5)
        elif "cross_attn" in name and weight.numel() == 1:
            weight.fill_(1)  # a gate that starts shut to the image
    return model


@torch.no_grad()
def logits(model):
    torch.manual_seed(0)  # Reformer hashes at random
    output = model(**inputs_for(model), use_cache=False)
    return output.logits if "logits" in output else torch.cat([output.image_embeds, output.text_embeds])


def skip_if_transformers_cannot_judge(kind):
    """Python 3.10 gets no release after 5.20."""
    if kind in ("falcon", "phimoe", "siglip", "t5") and Version(transformers.__version__) < Version("5.21"):
        pytest.skip(f"transformers {transformers.__version__} by itself cannot open {kind} in compressed-tensors")
