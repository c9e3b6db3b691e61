from __future__ import annotations

import copy
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from transformers.utils.quantization_config import QuantizationConfigMixin

from nybble import _matrix
from nybble._products import Activations, checked_activations

METHOD = "nybble"


class NybbleConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """A `quantization_config` for transformers, with which a model's layers run on nybble.

    Args:
        quantize: whether to quantize the 16-bit layers. By default they are quantized only if the checkpoint has no
            quantized layer. Embeddings, heads and routers never are. A mapping means yes, and holds `options`.
        ignore: layers whose names hold any of these texts stay, or become, ordinary ones.
        fuse: join q, k and v into `qkv_proj`, and gate and up into `gate_up_proj`, where they allow it. For inference.
            By default they keep their names, and are joined on CUDA until something needs them apart.
        head_bits: 8 or 4, to quantize a 16-bit output layer too. A tied embedding keeps its own weights.
        activations: what the layers may turn x into, as in `nybble.matmul`. "fp8" is faster for prompts on CUDA.
        options: those of `nybble.quantize`. Without a `group_size`, the groups are of 32, and have zero points unless
            the model has experts.
    """

    # What config.json must say of the model's files, if they are quantized. Saving the config alone then does no harm.
    of_files: Mapping[str, Any] | None = None

    # nybble.from_pretrained sets these. A device needs no accelerate, as a device_map does.
    device: torch.device | None = None
    widened_from: torch.dtype | None = None  # the checkpoint's type, if it was loaded as float32 without being asked
    reads_whole_folder = False  # since its weights have names that transformers does not know
    gguf: tuple[str, dict[str, Any]] | None = None  # a file, and the state_dict that transformers takes in its place

    def __init__(
        self,
        *,
        quantize: bool | Mapping[str, Any] | None = None,
        ignore: Sequence[str] = (),
        fuse: bool | None = None,
        head_bits: int | None = None,
        activations: Activations | None = None,
        **options: Any,
    ) -> None:
        self.quant_method = METHOD
        self.quantize = None if quantize is None else isinstance(quantize, Mapping) or bool(quantize)
        self.options = {**quantize, **options} if isinstance(quantize, Mapping) else options
        self.ignore = [ignore] if isinstance(ignore, str) else list(ignore)
        self.fuse = fuse
        self.head_bits = head_bits
        self.activations = None if activations is None else checked_activations(activations)
        if head_bits not in (None, 4, 8) or isinstance(head_bits, float):
            raise ValueError(f"head_bits is {head_bits!r}; it must be 8, 4 or None")
        inspect.signature(_matrix.quantize).bind(None, **self.options)
        if self.options.get("group_size", 0) is None:
            raise TypeError("group_size is None; leave it out for the default, or give 0 for whole rows")

    def get_loading_attributes(self) -> dict[str, Any]:
        """What transformers keeps of this config, if the checkpoint has its own."""
        return {
            name: getattr(self, name) for name in ("quantize", "options", "ignore", "fuse", "head_bits", "activations")
        }

    def get(self, key: str, default: Any = None) -> Any:
        """transformers takes it for a dict if a loaded model's config is given to `from_pretrained`."""
        return self.to_dict().get(key, default)

    def to_dict(self) -> dict[str, Any]:
        if self.of_files is not None:
            return copy.deepcopy(dict(self.of_files))
        options = {name: one if isinstance(one, int) else str(one) for name, one in self.options.items()}
        options |= {name: one for name in ("head_bits", "activations") if (one := getattr(self, name))}
        return {"quant_method": METHOD, "quantize": self.quantize, "ignore": self.ignore, "fuse": self.fuse, **options}

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> NybbleConfig:
        """A checkpoint's own settings are left to `Checkpoint`, which knows each writer's."""
        if settings.get("quant_method") != METHOD or "config_groups" in settings:
            config = cls(quantize=False)
            config.of_files = settings
            return config
        return cls(**{name: one for name, one in settings.items() if name != "quant_method"})
