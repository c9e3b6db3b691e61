import json

import pytest
import torch
from safetensors.torch import save_file


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(1)


@pytest.fixture
def save(tmp_path):
    """Writes a model folder whose tensors are those given, under the name "layer"."""

    def write(tensors, config=None):
        named = {f"layer.{part}": tensor.contiguous() for part, tensor in tensors.items() if tensor is not None}
        save_file(named, tmp_path / "model.safetensors")
        (tmp_path / "config.json").write_text(json.dumps(config or {}))
        return tmp_path

    return write
