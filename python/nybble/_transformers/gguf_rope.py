"""What a GGUF file says of its rotary embedding. transformers takes the base, and would leave out the rest."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from nybble._checkpoint import Checkpoint

_FACTORS, _SHORT, _LONG = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"
ROPE_TENSORS = (_FACTORS, _SHORT, _LONG)

_SCALING = {
    "type": "rope_type",
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
    "attn_factor": "attention_factor",
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
}
_UNROTATED = 1e20  # a factor that leaves nothing of its frequency


def complete_rope(config: Any, checkpoint: Checkpoint, metadata: Mapping[str, Any]) -> None:
    if not (rope := getattr(config, "rope_parameters", None)):
        return
    rope = rope.get("full_attention", rope)  # layers with a sliding window are never scaled
    prefix = f"{metadata['general.architecture']}.rope."
    stored = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    scaling = {theirs: stored[f"scaling.{ours}"] for ours, theirs in _SCALING.items() if f"scaling.{ours}" in stored}
    names = [entry.name for entry in checkpoint.entries() if entry.name in ROPE_TENSORS]
    factors = {name: checkpoint.read_tensor(name).tolist() for name in names}

    if rope["rope_type"] == "proportional":
        rotated = [factor for factor in factors.get(_FACTORS, ()) if factor < _UNROTATED]
        if set(rotated) == {1}:
            rope["partial_rotary_factor"] = len(rotated) / len(factors.pop(_FACTORS))
    elif "partial_rotary_factor" in rope and "dimension_count" in stored:
        width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        rope["partial_rotary_factor"] = stored["dimension_count"] / width

    kind = scaling.pop("rope_type", "none")
    if not factors and kind in ("linear", "yarn"):
        if rope["rope_type"] == "default":  # or else the caller has chosen
            rope |= {"rope_type": kind} | scaling
    elif factors or kind != "none":
        if rope["rope_type"] != "default" or kind not in ("none", "longrope") or not factors:
            raise NotImplementedError(f"the file scales its rope by {[*factors, kind]}, which does not go with {rope}")
        # transformers' one kind of rope with a factor for each frequency.
        rope |= {"rope_type": "longrope", "factor": 1.0, "attention_factor": 1.0}
        rope |= {"original_max_position_embeddings": config.max_position_embeddings} | scaling
        rope["short_factor"] = factors.get(_FACTORS) or factors[_SHORT]
        rope["long_factor"] = factors.get(_FACTORS) or factors[_LONG]
    if "original_max_position_embeddings" in rope and hasattr(config, "original_max_position_embeddings"):
        config.original_max_position_embeddings = rope["original_max_position_embeddings"]
