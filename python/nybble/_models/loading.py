"""Builds a transformers model around a checkpoint's 4-bit layers, one layer at a time."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import huggingface_hub
import torch
import transformers
from transformers.initialization import no_init_weights
from transformers.utils.logging import tqdm

from nybble._checkpoint import Checkpoint
from nybble._models.filling import Filler
from nybble._models.fusing import fuse_layers
from nybble._models.saving import prepare_for_saving
from nybble._packed import device_index, open_device
from nybble.torch._module import PackedModule


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    *,
    device: str | torch.device | None = None,
    dtype: torch.dtype | Literal["auto"] | None = None,
    quantize: bool | Mapping[str, Any] | None = None,
    ignore: Sequence[str] = (),
    fuse: bool = False,
    auto_class: Any = transformers.AutoModelForCausalLM,
    attn_implementation: str | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    local_files_only: bool = False,
) -> Any:
    """An ordinary transformers model, whose 4-bit layers run on nybble.

    Args:
        name_or_path: a folder of safetensors, or a model's name on the Hugging Face Hub.
        device: by default CUDA if there is one.
        dtype: of the activations and the other weights. By default the config's, but float32 on the CPU.
        quantize: whether to quantize the 16-bit layers, or the options of `nybble.quantize` for that. By default they
            are quantized only if the checkpoint has no 4-bit layer. Embeddings, heads and routers never are. Without
            a `group_size`, the groups are of 32 and have zero points.
        ignore: layers whose names hold any of these texts stay, or become, ordinary ones.
        fuse: join q, k and v into `qkv_proj`, and gate and up into `gate_up_proj`, where they allow it. For inference.
        auto_class: this and the rest are as in transformers.
    """
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    open_device(device_index(device))
    folder = _find_folder(
        name_or_path, revision=revision, token=token, cache_dir=cache_dir, local_files_only=local_files_only
    )
    checkpoint = Checkpoint(folder)
    if checkpoint.problem is not None:
        raise NotImplementedError(f"cannot load {folder}: {checkpoint.problem}")
    config = transformers.AutoConfig.from_pretrained(folder)
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    if dtype in (None, "auto"):
        dtype = (config.dtype if dtype == "auto" or torch.device(device).type != "cpu" else None) or torch.float32
    build = getattr(auto_class, "from_config", None) or auto_class._from_config
    with _without_parameters(), no_init_weights():
        model = build(config, dtype=dtype, attn_implementation=attn_implementation)

    if quantize is None:
        quantize = all(entry.kind == "dense" for entry in checkpoint.entries())
    options = {} if quantize is True else None if quantize is False else quantize
    filler = Filler(checkpoint, model, torch.device(device), options, [ignore] if isinstance(ignore, str) else ignore)
    _require_all_applied(filler)
    _warn_of_idle_ignores(filler)
    for name, module in tqdm(filler.modules(), desc="Loading weights"):
        filler.fill(name, module)
    _tie(model)
    _require_complete(filler, folder)
    _report(filler)

    model.to(device).eval()
    if fuse:
        fuse_layers(model)
    _require_working(model)
    prepare_for_saving(model)
    model.name_or_path = model.config.name_or_path = os.fspath(name_or_path)
    if (folder / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return model


def _find_folder(name_or_path: str | os.PathLike[str], **hub_options: Any) -> Path:
    path = Path(os.path.expanduser(name_or_path))
    if path.is_dir():
        return path
    if path.exists():
        raise ValueError(f"{path} is a file; give the folder that holds config.json and the safetensors")
    if not isinstance(name_or_path, str) or name_or_path.startswith(("/", ".", "~")) or name_or_path.count("/") > 1:
        raise FileNotFoundError(f"there is no folder {path}")
    wanted = ["*.safetensors", "*.json"]
    return Path(
        huggingface_hub.snapshot_download(name_or_path, allow_patterns=wanted, ignore_patterns="*/*", **hub_options)
    )


@contextmanager
def _without_parameters() -> Iterator[None]:
    """Unlike the meta device, this leaves buffers their values, which no checkpoint holds."""

    def to_meta(module: torch.nn.Module, name: str, parameter: torch.nn.Parameter) -> torch.nn.Parameter:
        return parameter if parameter.is_meta else torch.nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with torch.nn.modules.module.register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        yield


def _tie(model: Any) -> None:
    for target, source in dict(model.all_tied_weights_keys).items():
        tensors = dict(model.named_parameters(remove_duplicate=False))
        if target not in tensors:  # it has 4-bit weights of its own
            del model.all_tied_weights_keys[target]
            model.config.tie_word_embeddings = False
        for empty, loaded in ((target, source), (source, target)):
            if empty in tensors and loaded in tensors and tensors[empty].is_meta:
                owner, _, leaf = empty.rpartition(".")
                setattr(model.get_submodule(owner), leaf, tensors[loaded])


def _require_complete(filler: Filler, folder: Path) -> None:
    sources, model = filler.sources, filler.model
    missing = [name for name, parameter in model.named_parameters() if parameter.is_meta]
    optional = [re.compile(pattern) for pattern in model._keys_to_ignore_on_load_missing or ()]
    for name, tensor in sources.wanted.items():
        is_buffer = not isinstance(tensor, torch.nn.Parameter)
        if is_buffer and name not in sources.by_parameter and not any(pattern.search(name) for pattern in optional):
            missing.append(name)
    if missing:
        raise ValueError(
            f"{folder} lacks {len(missing)} of the weights of {type(model).__name__}, such as {missing[0]!r}"
        )


def _require_all_applied(filler: Filler) -> None:
    """A quantizer may add a tensor that its own code applies, as AWQ does to a GELU.

    A spare part, such as a second head or a vision tower, lies outside the modules that run.
    """
    if all(entry.kind == "dense" for entry in filler.checkpoint.entries()):
        return
    modules = dict(filler.model.named_modules(remove_duplicate=False))
    for name, place in filler.sources.unused.items():
        for path in (place, f"{filler.model.base_model_prefix}.{place}"):
            layer, owner = re.match(r".*?\.\d+(?=\.)", path), modules.get(path.rpartition(".")[0])
            if (layer is not None and layer[0] in modules) or (owner is not None and not owner._modules):
                if filler.checkpoint.find(name).kind == "unsupported":
                    filler.checkpoint.layer(name)  # which raises the exception that suits its problem
                raise NotImplementedError(
                    f"the checkpoint has a tensor {name!r} that {type(filler.model).__name__} has no place for; it "
                    "lies in a module that runs, whose results it may change"
                )


def _warn_of_idle_ignores(filler: Filler) -> None:
    names = [name for name, _ in filler.model.named_modules()]
    for text in filler.ignored:
        if not any(text in name for name in names):
            warnings.warn(f"ignore has {text!r}, which is in no module's name", stacklevel=3)


def _report(filler: Filler) -> None:
    for names, what in (
        (list(filler.sources.unused), "tensors that the model has no place for"),
        (filler.dequantized, "layers that were dequantized"),
    ):
        if names:
            warnings.warn(f"the checkpoint has {len(names)} {what}, such as {names[0]!r}", stacklevel=3)
    if not any(isinstance(module, PackedModule) for module in filler.model.modules()) and filler.quantizing is not None:
        warnings.warn(f"no layer of {type(filler.model).__name__} could be quantized", stacklevel=3)


def _require_working(model: Any) -> None:
    """Some models read a layer's `weight` for themselves, which is best found out now."""
    if model.main_input_name != "input_ids" or not any(isinstance(one, PackedModule) for one in model.modules()):
        return
    tokens = torch.ones(1, 2, dtype=torch.long, device=model.device)
    try:
        with torch.no_grad():
            model(tokens, **({"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}))
    except (RuntimeError, TypeError) as error:
        raise NotImplementedError(
            f"{type(model).__name__} does not run with 4-bit layers ({error}). If its code reads a layer's weight, "
            "as the traceback above shows, name that layer in `ignore`"
        ) from error
