"""Inputs for a tiny model, worked out from its class and config: tokens, and an image or a sound if it takes one."""

import inspect

import torch

TOKENS = torch.arange(3, 21).view(2, 9)
# A config asks for an image or a sound by naming these as its placeholders.
IMAGE_TOKEN, AUDIO_TOKEN = 300, 301
PATCH, GRID = 8, 8
IMAGE = PATCH * GRID
FRAMES = 200

# The first three turn an image into tokens of a real vocabulary; the last one's signature hides its image inputs.
_TEXT_ONLY = {"apertus1p5", "chameleon", "emu3", "diffusion_gemma"}

_PATCHES = GRID * GRID
_PATCH_VALUES = 3 * PATCH * PATCH
# Where the signature does not tell the layout.
_PIXEL_SHAPES = {
    **dict.fromkeys(["inkling2", "inkling2_loop"], (_PATCHES, 2 * PATCH, 2 * PATCH, 3)),
    **dict.fromkeys(["fuyu", "molmo2", "molmo3"], (1, _PATCHES, _PATCH_VALUES)),
    **dict.fromkeys(["kimi_k25", "paddleocr_vl"], (_PATCHES, 3, PATCH, PATCH)),
    "instructblipvideo": (1, 1, 3, IMAGE, IMAGE),
}
# Where the model has no encoding method that would tell.
_PLACEHOLDERS = {
    "fuyu": _PATCHES,
    "granite4_vision": 36,
    "instructblipvideo": 16,
    "musicflamingo": FRAMES // 4,
    "qwen2_audio": FRAMES // 4,
}
_CHANNELS_FIRST = {"glmasr", "voxtral_realtime"}


def _parameters(function):
    return inspect.signature(function).parameters.keys()


def _accepted(function, inputs, device):
    return {name: one.to(device) for name, one in inputs.items() if name in _parameters(function)}


def _setting(config, *names, default=None):
    """The first of these that the config has, or else that one of its parts has."""
    parts = [config]
    for part in parts:
        parts += filter(None, (getattr(part, name, None) for name in part.sub_configs))
    return next((getattr(part, name) for part in parts for name in names if getattr(part, name, None)), default)


def _noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def _ones(*shape):
    return torch.ones(shape, dtype=torch.long)


def _pixel_shape(config, takes):
    if config.model_type in _PIXEL_SHAPES:
        return _PIXEL_SHAPES[config.model_type]
    if takes & {"image_grid_thw", "image_grid_hw"}:
        return _PATCHES, _PATCH_VALUES * _setting(config, "temporal_patch_size", "patch_temporal", default=1)
    if takes & {"spatial_shapes", "image_position_ids"}:
        return 1, _PATCHES, _PATCH_VALUES
    if hasattr(config, "image_grid_pinpoints"):
        return 1, 2, 3, IMAGE, IMAGE
    if takes & {"pixel_attention_mask", "image_attention_mask"}:
        return 1, 1, 3, IMAGE, IMAGE
    if "aspect_ratio_ids" in takes:
        return 1, 1, config.vision_config.max_num_tiles, 3, IMAGE, IMAGE
    return 1, 3, IMAGE, IMAGE


def _image(config, takes):
    picture = _noise(1, 3, IMAGE, IMAGE)
    places = torch.cartesian_prod(torch.arange(GRID), torch.arange(GRID))[None]
    inputs = {
        "pixel_values": _noise(*_pixel_shape(config, takes)),
        "high_res_pixel_values": picture,
        "flattened_patches": torch.cat([places + 1, _noise(1, _PATCHES, _PATCH_VALUES)], -1),
        "image_grid_thw": torch.tensor([[1, GRID, GRID]]),
        **dict.fromkeys(["image_grid_hw", "spatial_shapes", "target_sizes"], torch.tensor([[GRID, GRID]])),
        "image_merge_sizes": torch.tensor([2]),
        "image_position_ids": places,
        "image_grids": torch.tensor([[GRID // 2, GRID // 2, 0, 0]]),
        "image_token_pooling": torch.arange(_PATCHES).view(-1, 4),
        "aspect_ratio_ids": _ones(1, 1),
        "aspect_ratio_mask": _ones(1, 1, _setting(config, "max_num_tiles", default=1)),
        "qformer_input_ids": TOKENS[:1],
    }
    if hasattr(config, "image_grid_pinpoints") or getattr(config, "vision_config", config).model_type == "pixtral":
        inputs["image_sizes"] = torch.tensor([[IMAGE, IMAGE]])
    if "spatial_shapes" in takes:
        inputs["pixel_attention_mask"] = _ones(1, _PATCHES)
    if "grounding_indices" in takes:  # Molmo 3 gives each patch a time too
        inputs["image_position_ids"] = torch.nn.functional.pad(places, (1, 0))
    if "fine_route" in takes:
        inputs["pixel_attention_mask"] = _ones(1, 1).bool()
    return inputs


def _sound(config, takes):
    if "input_values" in takes:
        shape = (1, 8000) if config.is_encoder_decoder else (1, 1, 6400)
        return {"input_values": _noise(*shape), "padding_mask": _ones(1, shape[-1])}
    names = "num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim", "input_dim", "d_model"
    features = _noise(1, _setting(config, *names), FRAMES)
    is_like_whisper = _setting(config, "max_source_positions", "n_window") and _setting(config, "num_mel_bins")
    inputs = {"input_features": features if is_like_whisper or config.model_type in _CHANNELS_FIRST else features.mT}
    if not config.model_type.startswith("granite_speech"):
        inputs |= dict.fromkeys(["input_features_mask", "feature_attention_mask"], _ones(1, FRAMES))
    if "padding_mask" in takes:
        inputs["padding_mask"] = _ones(1, config.audio_chunk_size)
    return inputs


def _count_placeholders(model, medium, inputs):
    """Only the encoder knows how many tokens it makes of its input."""
    name = f"get_{medium}_features"
    encoders = [getattr(module, name) for module in model.modules() if hasattr(module, name)]
    if model.config.model_type in _PLACEHOLDERS or not encoders:
        return _PLACEHOLDERS.get(model.config.model_type, 0)
    encode = encoders[-1]
    features = encode(**_accepted(encode, inputs, model.device), return_dict=True).pooler_output
    return sum(one.shape[:-1].numel() for one in features)


def name_placeholder(config, model_class):
    """Makes the config ask for whichever medium the class takes."""
    takes = _parameters(model_class.forward)
    if config.model_type in _TEXT_ONLY:
        return
    if takes & {"pixel_values", "flattened_patches"}:
        config.image_token_id = IMAGE_TOKEN
    elif takes & {"input_features", "input_values"}:
        config.audio_token_id = AUDIO_TOKEN


def _prompt(placeholder, count):
    tokens = torch.cat([TOKENS[0], torch.full([count], placeholder), TOKENS[1]])[None]
    return {
        "input_ids": tokens,
        **dict.fromkeys(["mm_token_type_ids", "image_embeds_position_mask"], (tokens == IMAGE_TOKEN).long()),
        "image_attention_mask": _ones(*tokens.shape, 1),
        "bbox": _noise(*tokens.shape, 4).sigmoid(),
    }


def _encoder_inputs(model):
    config, takes = model.config, _parameters(model.forward)
    placeholder = _setting(config, "image_token_id", "audio_token_id")
    if config.model_type == "kyutai_speech_to_text":  # a step is a text token and a token from each codebook
        return {"input_ids": TOKENS[..., None].expand(-1, -1, 1 + config.num_codebooks)}
    if config.model_type in _TEXT_ONLY or placeholder not in (IMAGE_TOKEN, AUDIO_TOKEN):
        return {"input_ids": TOKENS}
    if placeholder == IMAGE_TOKEN:
        image = _image(config, takes)
        return image | _prompt(IMAGE_TOKEN, _count_placeholders(model, "image", image))
    sound = _sound(config, takes)
    if "decoder_input_ids" in takes:
        return sound
    count = _count_placeholders(model, "audio", sound)
    if "num_delay_tokens" in takes:  # the sound is added to the text, step by step
        return sound | {"input_ids": torch.arange(3, 3 + count)[None]}
    return sound | _prompt(AUDIO_TOKEN, count)


def inputs_for(model):
    inputs = _encoder_inputs(model)
    if not getattr(model.config, "use_decoder_only_language_model", False):
        inputs["decoder_input_ids"] = TOKENS[: len(inputs.get("input_ids", [0]))]
    return _accepted(model.forward, inputs, model.device)
