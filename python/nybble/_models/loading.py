"""Builds a transformers model around a checkpoint's 4-bit layers, one layer at a time."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from transformers.initialization import no_init_weights
from transformers.utils.logging import tqdm

from nybble._checkpoint import Checkpoint
from nybble._models.filling import Filler
from nybble._models.fusing import fuse_layers
from nybble._packed import device_index, open_device

# What save_pretrained then writes beside the layers' state.
_SAVED_AS = {"quant_method": "compressed-tensors", "format": "pack-quantized", "quantization_status": "compressed"}


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    *,
    device: str | torch.device | None = None,
    dtype: torch.dtype | None = None,
    quantize: bool | Mapping[str, Any] | None = None,
    fuse: bool = False,
    auto_class: Any = transformers.AutoModelForCausalLM,
    revision: str | None = None,
    **model_options: Any,
) -> Any:
    """An ordinary transformers model, whose 4-bit layers run on nybble.

    Args:
        name_or_path: a folder of safetensors, or a model's name on the Hugging Face Hub.
        device: by default CUDA if there is one.
        dtype: of the activations and the other weights. By default the config's, but float32 on the CPU.
        quantize: whether to quantize the 16-bit layers, or the options of `nybble.quantize` for that. By default they
            are quantized only if the checkpoint has no 4-bit layer. Embeddings, heads and routers never are.
        fuse: join q, k and v into `qkv_proj`, and gate and up into `gate_up_proj`, where they allow it. For inference.
        model_options: for `auto_class.from_config`, such as `attn_implementation`.
    """
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    open_device(device_index(device))
    folder = _find_folder(name_or_path, revision)
    checkpoint = Checkpoint(folder)
    config = transformers.AutoConfig.from_pretrained(folder)
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    if dtype is None:
        dtype = (config.dtype if torch.device(device).type != "cpu" else None) or torch.float32
    with _without_parameters(), no_init_weights():
        model = auto_class.from_config(config, dtype=dtype, **model_options)

    if quantize is None:
        quantize = all(entry.kind == "dense" for entry in checkpoint.entries())
    options = {} if quantize is True else None if quantize is False else quantize
    filler = Filler(checkpoint, model, torch.device(device), options)
    for name, module in tqdm(filler.modules(), desc="Loading weights"):
        filler.fill(name, module)
    _tie_and_check(model, folder)
    if unused := [entry.name for entry in filler.sources.unused if entry.kind != "dense"]:
        warnings.warn(f"the model has no place for {len(unused)} quantized layers, such as {unused[0]!r}", stacklevel=2)

    model.to(device)
    if fuse:
        fuse_layers(model)
    model.config.quantization_config = dict(_SAVED_AS)
    model._weight_conversions = []  # or saving would give the tensors their old names
    model.name_or_path = model.config.name_or_path = os.fspath(name_or_path)
    if (folder / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return model.eval()


def _find_folder(name_or_path: str | os.PathLike[str], revision: str | None) -> Path:
    path = Path(name_or_path)
    if path.is_dir():
        return path
    if path.exists():
        raise ValueError(f"{path} is a file; give the folder that holds config.json and the safetensors")
    if not isinstance(name_or_path, str) or name_or_path.startswith(("/", ".", "~")) or name_or_path.count("/") > 1:
        raise FileNotFoundError(f"there is no folder {path}")
    wanted = ["*.safetensors", "*.json"]
    return Path(
        huggingface_hub.snapshot_download(name_or_path, revision=revision, allow_patterns=wanted, ignore_patterns="*/*")
    )


@contextmanager
def _without_parameters() -> Iterator[None]:
    """Unlike the meta device, this leaves buffers their values, which no checkpoint holds."""

    def to_meta(module: torch.nn.Module, name: str, parameter: torch.nn.Parameter) -> torch.nn.Parameter:
        return parameter if parameter.is_meta else torch.nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with torch.nn.modules.module.register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        yield


def _tie_and_check(model: Any, folder: Path) -> None:
    for target, source in model.all_tied_weights_keys.items():
        tensors = dict(model.named_parameters(remove_duplicate=False))
        for empty, loaded in ((target, source), (source, target)):
            if empty in tensors and loaded in tensors and tensors[empty].is_meta:
                owner, _, leaf = empty.rpartition(".")
                setattr(model.get_submodule(owner), leaf, tensors[loaded])
    if missing := [name for name, parameter in model.named_parameters() if parameter.is_meta]:
        raise ValueError(
            f"{folder} lacks {len(missing)} of the weights of {type(model).__name__}, such as {missing[0]!r}"
        )
