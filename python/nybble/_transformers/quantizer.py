"""The quantizer that transformers calls as it loads a model, and its registration."""

from __future__ import annotations

import functools
import json
import os
import re
from collections.abc import Mapping
from typing import Any

import torch
from transformers.core_model_loading import PrefixChange
from transformers.integrations.accelerate import get_device
from transformers.quantizers import HfQuantizer, auto, register_quantizer

from nybble._packed import device_index, open_device
from nybble._transformers import adapters, methods, saving
from nybble._transformers.config import METHOD, NybbleConfig
from nybble._transformers.dequantized import DEQUANTIZED_INDEX
from nybble._transformers.files import Files, safetensors_in, with_text_config
from nybble._transformers.loading import Loading

# The values of quant_method whose checkpoints nybble reads.
_METHODS = (
    *("gptq", "awq", "auto-round", "quark", "compressed-tensors", "bitsandbytes_4bit", "torchao"),
    *("mxfp4", "nvfp4", "modelopt", METHOD),
)


@register_quantizer(METHOD)
class NybbleQuantizer(HfQuantizer):  # type: ignore[misc]
    is_trainable = True
    is_compileable = True

    def __init__(self, quantization_config: NybbleConfig, **options: Any) -> None:
        # To transformers every checkpoint is a 16-bit one: it casts what it loads, and reads no tensor ahead of time.
        super().__init__(quantization_config, pre_quantized=False)
        self._device_map: Any = None
        self._has_own_names = False

    def validate_environment(self, device_map: Any = None, **options: Any) -> None:
        """Called again once transformers has made a map of "auto"."""
        self._device_map = device_map
        for name, device in device_map.items() if isinstance(device_map, Mapping) else ():
            if device == "disk":
                raise NotImplementedError(
                    f"the device_map offloads {name or 'the model'} to disk, which nybble does not do; give it room on "
                    "the GPUs or the CPU with max_memory"
                )
            open_device(device_index(torch.device(device)))

    def update_device_map(self, device_map: Any) -> Any:
        if (device := self.quantization_config.device) is not None:
            self.validate_environment(device_map := {"": device})
        return device_map

    def update_attn_implementation(self, config: Any) -> Any:
        """The one hook that sees the config before transformers looks for the files."""
        if getattr(config, "distributed_config", None) is not None:
            raise NotImplementedError("nybble's layers cannot be sharded by transformers; use a device_map")
        self._has_own_names = getattr(config, "transformers_weights", None) == DEQUANTIZED_INDEX
        for one in with_text_config(config):
            if getattr(one, "transformers_weights", None) in (DEQUANTIZED_INDEX, saving.NO_WEIGHTS):
                del one.transformers_weights
        return config

    update_tp_plan = update_attn_implementation  # its name in transformers 5.17

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: list[str] | None, **_: Any) -> None:
        self._model = model
        if self.quantization_config.gguf is not None:
            from nybble._transformers.gguf_files import GgufFiles

            (path, state_dict), self.quantization_config.gguf = self.quantization_config.gguf, None
            self._files: Files = GgufFiles(path, model)
            state_dict |= dict.fromkeys(self._files.tensors, torch.empty(0))
            return
        if not checkpoint_files:
            raise NotImplementedError("nybble loads a model from its files, and not from a state_dict")
        whole_folder = self.quantization_config.reads_whole_folder
        if whole_folder:  # transformers goes on to read this very list
            checkpoint_files[:] = safetensors_in(os.path.dirname(checkpoint_files[0]))
        self._files = Files(checkpoint_files, getattr(model.config, "extra_files", ()), whole_folder)

    def update_weight_conversions(self, conversions: list[Any], *_: Any) -> list[Any]:
        if self._files.conversions is not None:
            conversions = self._files.conversions
        elif self._has_own_names:
            conversions = [one for one in conversions if isinstance(one, PrefixChange)]
        self._loading = Loading(self._model, self._files, conversions, self.quantization_config, self._device_of)
        return self._loading.conversions

    def _device_of(self, name: str) -> torch.device:
        return torch.device(get_device(self._device_map, name))

    def param_element_size(self, model: Any, name: str, parameter: torch.Tensor) -> float:
        is_packed = hasattr(self, "_loading") and name in self._loading.plan.packed
        return self._loading.plan.bytes_per_weight(name) if is_packed else parameter.element_size()

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        loading = self._loading
        del self._loading, self._files, self._model  # the model holds its quantizer
        loading.finish()
        # With this flag transformers refuses half(), float() and training without an adapter, all of which work.
        model.is_quantized = False
        # Only prepare_model_for_kbit_training reads this. It then turns on checkpointing, and keeps the model's type.
        model.hqq_quantized = True

    def is_serializable(self) -> bool:
        return True


methods.extend_models()
adapters.watch_for_adapters()


class _Choice:
    """Stands in for another quantizer's config class, which keeps the checkpoints that have no 4-bit layers."""

    def __init__(self, theirs: Any) -> None:
        self.theirs = theirs

    def from_dict(self, settings: Mapping[str, Any]) -> Any:
        chosen = NybbleConfig if self.theirs is None or _may_have_4_bits(settings) else self.theirs
        return chosen.from_dict(settings)


def _may_have_4_bits(settings: Mapping[str, Any]) -> bool:
    widths = re.findall(
        r'(?:"(?:num_|w_)?bits": |\b(?:u?int|(?:mx|nv)?fp|nf|float))(\d+)', json.dumps(settings).lower()
    )
    return "4" in widths or not {*widths} - {"16", "32"}


def _merge_configs(theirs: Any, of_files: Any, given: Any) -> Any:
    """Code that was written for another quantizer may pass that one's config, to choose among its kernels."""
    is_foreign = isinstance(of_files, dict) and given is not None and not isinstance(given, NybbleConfig)
    if not (is_foreign and isinstance(ours := auto.AutoQuantizationConfig.from_dict(of_files), NybbleConfig)):
        return theirs(of_files, given)
    if getattr(given, "dequantize", False) or not getattr(given, "run_compressed", True):
        ours.ignore = [""]
    return ours


def register() -> None:
    """From now on, transformers runs the 4-bit checkpoints that it loads in this process on nybble."""
    configs = auto.AUTO_QUANTIZATION_CONFIG_MAPPING
    if METHOD not in configs:
        configs.update({method: _Choice(configs.get(method)) for method in _METHODS})
        auto.LOADING_ATTRIBUTES_CONFIG_TYPES += (NybbleConfig,)
        merge = functools.partial(_merge_configs, auto.AutoHfQuantizer.merge_quantization_configs)
        auto.AutoHfQuantizer.merge_quantization_configs = staticmethod(merge)
