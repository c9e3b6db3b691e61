import json

import pytest
import torch
from safetensors.torch import save_file


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(1)


@pytest.fixture(autouse=True)
def without_torchscript(monkeypatch):
    """It is gone from newer PyTorch, and some packages still ask for it as they are imported."""
    monkeypatch.setattr(torch.jit, "script", lambda function: function, raising=False)


@pytest.fixture
def llama():
    """One block, with a K of 192 in its down_proj."""
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 2, "num_hidden_layers": 1}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **sizes)).eval()


@pytest.fixture
def save(tmp_path):
    """Writes a model folder whose tensors are those given, under the name "layer"."""

    def write(tensors, config=None):
        named = {f"layer.{part}": tensor.contiguous() for part, tensor in tensors.items() if tensor is not None}
        save_file(named, tmp_path / "model.safetensors")
        (tmp_path / "config.json").write_text(json.dumps(config or {}))
        return tmp_path

    return write
