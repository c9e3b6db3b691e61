"""`nybble.from_pretrained`: it picks the class, the device and the type, and transformers does the rest."""

from __future__ import annotations

import copy
import glob
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from transformers.utils import CONFIG_NAME, cached_file, find_adapter_config_file

from nybble._checkpoint import Checkpoint
from nybble._products import Activations
from nybble._transformers.config import NybbleConfig
from nybble._transformers.files import SETTINGS_FILES, forget_quantization, safetensors_in, with_text_config
from nybble._transformers.gguf_rope import complete_rope

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    *model_arguments: Any,
    device: str | torch.device | None = None,
    dtype: torch.dtype | str | None = None,
    quantize: bool | Mapping[str, Any] | None = None,
    ignore: Sequence[str] = (),
    fuse: bool | None = None,
    head_bits: int | None = None,
    activations: Activations | None = None,
    auto_class: Any = None,
    **options: Any,
) -> Any:
    """An ordinary transformers model, whose 4-bit layers run on nybble.

    Args:
        name_or_path: a model's folder, its name on the Hugging Face Hub, or a GGUF file.
        device: by default CUDA if there is one, unless there is a `device_map`.
        dtype: of the activations and the other weights. By default the config's, but float32 on the CPU.
        quantize, ignore, fuse, head_bits, activations: as in `NybbleConfig`.
        auto_class: the kind of model. By default the one that the checkpoint names.
        options: those of transformers' `from_pretrained`.
    """
    if (
        (file := os.path.expanduser(name_or_path)).endswith(".gguf")
        and not os.path.isdir(file)
        and "gguf_file" not in options
    ):
        if not os.path.exists(file):
            raise FileNotFoundError(f"there is no file {file}")
        name_or_path, options["gguf_file"] = os.path.split(os.path.abspath(file))
    name = _resolve(name_or_path)
    ours = {"quantize": quantize, "ignore": ignore, "fuse": fuse, "head_bits": head_bits, "activations": activations}
    settings = _settings(options.pop("quantization_config", None), ours)
    if options.get("device_map") is None:
        settings.device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if device is None else device)
    elif device is not None:
        raise ValueError("give a device or a device_map, and not both")
    older_dtype = options.pop("torch_dtype", None)

    hub = {option: value for option in _HUB_OPTIONS if (value := options.pop(option, None)) is not None}
    gguf = {"gguf_file": file} if (file := options.pop("gguf_file", "")) else {}
    of_adapter = hub | (options.get("adapter_kwargs") or {})
    has_adapter = find_adapter_config_file(name, **of_adapter) is not None
    base, base_hub = name, hub
    if has_adapter and not os.path.exists(os.path.join(name, file or CONFIG_NAME)):
        base, base_hub = _base_model(name, hub, of_adapter)
    if gguf:
        path: Any = cached_file(base, file, **base_hub)
        checkpoint = _open_gguf(path)
    elif not os.path.exists(os.path.join(base, CONFIG_NAME)) and (files := glob.glob("*.gguf", root_dir=base)):
        raise ValueError(f"{base} has no {CONFIG_NAME}; for its GGUF file, pass gguf_file={files[0]!r}")
    config, options = _read_config(options.pop("config", None) or base, base_hub | gguf, options)
    stored = next(filter(None, (getattr(one, "quantization_config", None) for one in with_text_config(config))), None)
    if isinstance(stored, (dict, NybbleConfig)):
        settings.of_files = NybbleConfig.from_dict(stored if isinstance(stored, dict) else stored.to_dict()).of_files
    forget_quantization(config)
    # transformers fetches only the config and the weights, but these may change what the weights mean.
    for file in SETTINGS_FILES:
        cached_file(
            base,
            file,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
            **base_hub,
        )

    dtype = dtype or older_dtype
    if dtype is None and _is_on_cpu(settings.device or options["device_map"]):
        dtype, settings.widened_from = torch.float32, config.dtype
    model_class = auto_class or _class_of(config, options.get("trust_remote_code"))
    options |= {"config": config, "dtype": dtype, "quantization_config": settings}
    if gguf:
        loaded = _load_gguf(model_class, path, checkpoint, model_arguments, options)
        model = loaded[0] if options.get("output_loading_info") else loaded
        model.name_or_path = model.config.name_or_path = base
        if has_adapter:
            model.load_adapter(name, options.get("adapter_name", "default"), adapter_kwargs=of_adapter)
        return loaded
    options |= hub
    try:
        return model_class.from_pretrained(name, *model_arguments, **options)
    except OSError as error:
        if "file named" not in str(error) or "variant" in options or not (files := _any_safetensors(base, base_hub)):
            raise
    settings.reads_whole_folder = True
    for one in with_text_config(config):
        one.transformers_weights = os.path.basename(files[0])
    return model_class.from_pretrained(name, *model_arguments, **options)


def _open_gguf(path: str) -> Checkpoint:
    """Before transformers does, which would meet a file that is cut short with an error of NumPy's."""
    checkpoint = Checkpoint(path)
    for entry in checkpoint.entries():
        if entry.kind == "unsupported":
            checkpoint.layer(entry.name)  # which raises the exception that suits its problem
    return checkpoint


def _load_gguf(
    model_class: Any, path: str, checkpoint: Checkpoint, arguments: Sequence[Any], options: dict[str, Any]
) -> Any:
    """transformers lets no other quantizer have a GGUF file, so it gets a state_dict that ours fills."""
    from nybble._transformers.gguf_files import read_metadata

    config, settings = options["config"], options["quantization_config"]
    complete_rope(config, checkpoint, read_metadata(path))
    config.architectures = config.architectures or [_model_class(_class_of(config, False), config).__name__]
    settings.of_files, settings.gguf = None, (path, {})
    if options["dtype"] in (None, "auto"):
        options["dtype"] = torch.bfloat16
    return _model_class(model_class, config).from_pretrained(None, *arguments, state_dict=settings.gguf[1], **options)


def _model_class(maybe_auto: Any, config: Any) -> Any:
    return maybe_auto._model_mapping[type(config)] if hasattr(maybe_auto, "_model_mapping") else maybe_auto


def _any_safetensors(name: str, hub: dict[str, Any]) -> list[str]:
    """transformers knows only the usual names of files, and AutoGPTQ for one has its own."""
    subfolder = hub.get("subfolder", "")
    if not os.path.isdir(name):
        settings = {option: value for option, value in hub.items() if option not in ("subfolder", "proxies")}
        name = snapshot_download(name, allow_patterns=os.path.join(subfolder, "*.safetensors"), **settings)
    return safetensors_in(os.path.join(name, subfolder))


def _resolve(name_or_path: str | os.PathLike[str]) -> str:
    name = os.path.expanduser(name_or_path)
    if os.path.isfile(name):
        raise ValueError(f"{name} is a file; give the folder that holds config.json and the weights")
    is_path = not isinstance(name_or_path, str) or name.startswith(("/", ".", "~")) or name.count("/") > 1
    if is_path and not os.path.isdir(name):
        raise FileNotFoundError(f"there is no folder {name}")
    return name


def _settings(given: Any, ours: dict[str, Any]) -> NybbleConfig:
    if given is None:
        return NybbleConfig(**ours)
    if not isinstance(given, NybbleConfig):
        raise TypeError(f"the quantization_config is a {type(given).__name__}; it must be a nybble.NybbleConfig")
    if ours["quantize"] is not None or any(ours.values()):
        raise ValueError("with a quantization_config, give quantize, ignore, fuse, head_bits and activations in it")
    return copy.copy(given)


def _base_model(name: str, hub: dict[str, Any], of_adapter: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """An adapter's folder may hold no model, but name one."""
    import peft

    base: Any = peft.PeftConfig.from_pretrained(name, **of_adapter).base_model_name_or_path
    return base, {option: value for option, value in hub.items() if option != "revision"}


def _read_config(source: Any, hub: dict[str, Any], options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Options such as `use_cache` go into the config, and the others are given back."""
    if isinstance(source, transformers.PreTrainedConfig):
        return copy.deepcopy(source), options
    config, unused = transformers.AutoConfig.from_pretrained(source, return_unused_kwargs=True, **hub, **options)
    for_both = ("trust_remote_code", "code_revision")
    return config, {option: value for option, value in options.items() if option in unused or option in for_both}


def _is_on_cpu(device_map: Any) -> bool:
    if device_map in ("auto", "balanced", "balanced_low_0", "sequential"):
        return not torch.cuda.is_available()
    return all(str(one) == "cpu" for one in (device_map.values() if isinstance(device_map, dict) else [device_map]))


def _class_of(config: Any, trust_remote_code: bool | None) -> Any:
    architecture = next(iter(config.architectures or ()), "")
    own_class = getattr(transformers, architecture, None)
    is_own = isinstance(config, getattr(own_class, "config_class", None) or ())
    remote = {auto: str(code) for auto, code in getattr(config, "auto_map", {}).items() if auto.startswith("AutoModel")}
    if remote and (trust_remote_code or not is_own):
        best = max(remote, key=lambda auto: (remote[auto].endswith(f".{architecture}"), auto == "AutoModelForCausalLM"))
        return getattr(transformers, best)
    if is_own:
        return own_class
    kinds = ["Seq2SeqLM", "SpeechSeq2Seq"] if config.is_encoder_decoder else []
    autos = [getattr(transformers, f"AutoModelFor{kind}") for kind in (*kinds, "ImageTextToText", "CausalLM")]
    return next((auto for auto in autos if type(config) in auto._model_mapping), transformers.AutoModel)
