"""`save_pretrained` for a model with packed weights. nybble reopens the folder exactly, and transformers rightly."""

from __future__ import annotations

import contextlib
import copy
import json
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.accelerate import load_offloaded_parameter
from transformers.modeling_utils import remove_tied_weights_from_state_dict
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME

from nybble._transformers.compressed import CannotReopen, describe, for_transformers_itself, packed_modules
from nybble._transformers.config import METHOD, NybbleConfig
from nybble._transformers.dequantized import DEQUANTIZED_INDEX, write_dequantized
from nybble._transformers.files import SETTINGS_FILES, forget_quantization, with_text_config

# What `nybble quantize` names as the weights of a model that transformers would misread.
NO_WEIGHTS = "these-4-bit-experts-need-nybble.from_pretrained.safetensors"


def save_pretrained(
    theirs: Any,
    model: Any,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    state_dict: dict[str, Tensor] | None = None,
    push_to_hub: bool = False,
    max_shard_size: int | str = "50GB",
    variant: str | None = None,
    *,
    for_transformers: bool = True,
    save_original_format: bool = True,
    **options: Any,
) -> None:
    """As transformers', but all or nothing.

    Args:
        for_transformers: where transformers could not open the 4-bit weights, add a dequantized copy for it.
    """
    if not model.should_save_on_this_rank(is_main_process):
        return
    folder = Path(save_directory)
    common = {"max_shard_size": max_shard_size, "variant": variant}
    if getattr(model, "_hf_peft_config_loaded", False):
        with _staged(folder, replaced=None) as staging:
            theirs(model, staging, state_dict=state_dict, **common, **options)
    else:
        if (folder / ADAPTER_CONFIG_NAME).exists():
            raise FileExistsError(f"{folder} holds an adapter, which would be applied to this model; save it elsewhere")
        _require_nothing_is_lost(model, folder, variant)
        with _staged(folder, _earlier_weights(variant)) as staging:
            if packed_modules(model):
                _write_model(theirs, model, staging, state_dict, for_transformers, **common, **options)
            else:
                options["save_original_format"] = save_original_format
                _write(theirs, model, staging, _tensors(model, state_dict), {}, **common, **options)
            _require_config_suits_other_variants(folder, staging, variant)
        _remember_files(model, folder)
    if push_to_hub:
        model.push_to_hub(options.pop("repo_id", folder.name), max_shard_size=max_shard_size, **options)


def _require_nothing_is_lost(model: Any, folder: Path, variant: str | None) -> None:
    """A save replaces the earlier model, as transformers' does. But that may not cost what a user does not expect."""
    names = sorted(os.listdir(folder)) if folder.is_dir() else []
    has_settings = any(name in SETTINGS_FILES for name in names)
    others = [name for name in names if name.endswith(".safetensors") and not name.startswith(("model", "dequantized"))]
    if others and has_settings:
        raise FileExistsError(f"{folder} holds {others[0]}, which would lose its settings; save this model elsewhere")
    replaces = CONFIG_NAME in names and any(map(_earlier_weights(variant).fullmatch, names))
    if replaces and packed_modules(model) and not has_settings and not _quantization_in(folder)[0]:
        raise FileExistsError(f"{folder} holds a model that is not quantized, which would be lost; save this elsewhere")


def _write_model(
    theirs: Any, model: Any, folder: Path, state: dict[str, Tensor] | None, for_transformers: bool, **options: Any
) -> None:
    dtype = _saved_dtype(model)
    tensors = _tensors(model, state)
    settings: dict[str, Any] = {"quantization_config": describe(model, tensors)}
    try:
        tensors, settings["quantization_config"] = for_transformers_itself(model, tensors, dtype)
    except CannotReopen as reason:
        # Only transformers reads this key. If the file is missing, it fails and does not make up weights.
        settings["transformers_weights"] = DEQUANTIZED_INDEX
        if for_transformers:
            warnings.warn(
                f"transformers cannot open this model in 4 bits, since {reason}. The folder gets a dequantized copy "
                "for it; for_transformers=False leaves that out",
                stacklevel=4,
            )
            write_dequantized(model, tensors, dtype, folder)
            settings["quantization_config"]["quant_method"] = METHOD
    _write(theirs, model, folder, tensors, settings, save_original_format=False, **options)


def _write(
    theirs: Any, model: Any, folder: Path, tensors: dict[str, Tensor], settings: dict[str, Any], **options: Any
) -> None:
    plain = copy.copy(model)
    plain.config = copy.deepcopy(model.config)
    forget_quantization(plain.config)
    for one in with_text_config(plain.config):
        vars(one).pop("transformers_weights", None)
    for name in ("hf_quantizer", "hf_device_map"):
        vars(plain).pop(name, None)
    theirs(plain, folder, state_dict=tensors, **options)
    _amend_config(folder / CONFIG_NAME, settings, _saved_dtype(model))


def _quantization_in(folder: Path) -> tuple[dict[str, Any] | None, bool]:
    """Its settings, and whether transformers is kept away from the weights."""
    config = json.loads((folder / CONFIG_NAME).read_bytes())
    return config.get("quantization_config"), config.get("transformers_weights") == DEQUANTIZED_INDEX


def _require_config_suits_other_variants(folder: Path, staging: Path, variant: str | None) -> None:
    """The models of a folder share one config, and one dequantized copy."""
    weights = r"(?:pytorch_)?model(?:\.([^.]+?))?(?:-\d{5}-of-\d{5})?\.(?:safetensors|bin)"
    others = [
        one for one in sorted(os.listdir(folder)) if (found := re.fullmatch(weights, one)) and found[1] != variant
    ]
    if others and (folder / CONFIG_NAME).exists() and _quantization_in(staging) != (_quantization_in(folder)[0], False):
        raise FileExistsError(f"{folder} also holds {others[0]}, which needs another config.json; save it elsewhere")


def _remember_files(model: Any, folder: Path) -> None:
    """For a later `config.save_pretrained`. That drops `transformers_weights`, so a missing method makes it fail."""
    if isinstance(ours := getattr(model.config, "quantization_config", None), NybbleConfig):
        settings, is_kept_away = _quantization_in(folder)
        if settings and is_kept_away:
            del settings["quant_method"]
        ours.of_files = settings


def _saved_dtype(model: Any) -> torch.dtype:
    widened_from = getattr(getattr(model.config, "quantization_config", None), "widened_from", None)
    dtype: torch.dtype = widened_from if widened_from and model.dtype == torch.float32 else model.dtype
    return dtype


def _tensors(model: Any, given: dict[str, Tensor] | None) -> dict[str, Tensor]:
    """Each tensor once. One that was widened goes back to the checkpoint's type, unless training has used the room."""
    state, dtype = model.state_dict() if given is None else given, _saved_dtype(model)
    left_out = model._keys_to_ignore_on_save or ()
    tensors = remove_tied_weights_from_state_dict({name: state[name] for name in state if name not in left_out}, model)
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for name, tensor in tensors.items():
        if tensor.is_meta:
            tensor = tensors[name] = load_offloaded_parameter(model, name)
        if name in parameters and tensor.dtype == model.dtype != dtype and tensor.equal(tensor.to(dtype).float()):
            tensors[name] = tensor.to(dtype)
    return dict(tensors)


def _amend_config(path: Path, settings: dict[str, Any], dtype: torch.dtype) -> None:
    """transformers writes the type that the model runs in, and drops `transformers_weights`."""
    typed = {"dtype": str(dtype).removeprefix("torch.")}
    config = json.loads(path.read_bytes(), object_hook=lambda part: part | typed if part.get("dtype") else part)
    if "transformers_weights" in settings and config.get("text_config"):
        config["text_config"]["transformers_weights"] = settings["transformers_weights"]
    path.write_text(json.dumps(config | settings, indent=2, sort_keys=True) + "\n")


def _earlier_weights(variant: str | None) -> re.Pattern[str]:
    """Files of an earlier model, which a reader would prefer to the new ones or take to describe them."""
    name, shard = re.escape(f".{variant}" if variant else ""), r"(-\d{5}-of-\d{5})"
    patterns = [rf"model{name}{shard}?\.safetensors", rf"model\.safetensors\.index{name}\.json"]
    patterns += [rf"dequantized{shard}\.safetensors", *map(re.escape, (DEQUANTIZED_INDEX, *SETTINGS_FILES))]
    return re.compile("|".join(patterns))


@contextlib.contextmanager
def _staged(folder: Path, replaced: re.Pattern[str] | None) -> Iterator[Path]:
    """Files are written to a hidden folder inside, and take their places only when all are complete."""
    new_folders = [one for one in (folder, *folder.parents) if not one.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(dir=folder, prefix=".saving-") as staging:
            yield Path(staging)
            written = sorted(os.listdir(staging), key=lambda name: name == CONFIG_NAME)
            for name in written:
                os.replace(os.path.join(staging, name), folder / name)
    except BaseException:
        if new_folders:
            shutil.rmtree(new_folders[0])
        for parent in new_folders[1:]:
            with contextlib.suppress(OSError):  # another job may be using it
                parent.rmdir()
        raise
    for path in folder.iterdir():
        if replaced is not None and replaced.fullmatch(path.name) and path.name not in written:
            path.unlink()
