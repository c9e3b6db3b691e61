"""The plug-in's environment variables."""

import os

from nybble._products import Activations


def _is_set(name: str) -> bool:
    value = os.environ.get(name) or "0"
    if value not in ("0", "1"):
        raise ValueError(f"{name} is {value!r}; it must be 0 or 1")
    return value == "1"


def is_preferred() -> bool:
    return _is_set("NYBBLE_VLLM")


def activations(checkpoint_asks_for_fp8: bool = False) -> Activations:
    return "fp8" if _is_set("NYBBLE_VLLM_FP8") or checkpoint_asks_for_fp8 else "int16"
