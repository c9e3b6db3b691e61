"""What release 0.1.0 wrote still opens. The files are that release's own output, and must never be made anew."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import KINDS, error, matrix_of

import nybble
from nybble.torch import Experts, Linear

STORED = Path(__file__).parents[1] / "compatibility/0.1.0/stored"


def layers(seed):
    modules = {kind: Linear(matrix_of(kind, n=9, k=100, seed=seed), torch.ones(9) - seed) for kind in KINDS}
    for kind in ("zero_points", "act_order", "subscales"):
        gate_up = [matrix_of(kind, n=8, k=100, seed=seed + i) for i in range(2)]
        down = [matrix_of("symmetric", n=100, k=4, seed=seed + i) for i in range(2)]
        modules[f"experts_{kind}"] = Experts(gate_up, down)
    return torch.nn.ModuleDict(modules)


def test_a_state_dict():
    saved, loaded = layers(seed=0), layers(seed=5)
    loaded.load_state_dict(load_file(STORED / "state_dict.safetensors"))
    x, routing = torch.randn(2, 100), (torch.tensor([[0], [1]]), torch.ones(2, 1))
    for name, module in loaded.items():
        given = (x, *routing) if isinstance(module, Experts) else (x,)
        assert torch.equal(module(*given), saved[name](*given)), name


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("writer", ["quantize", "save_pretrained"])
def test_a_folder(writer):
    with torch.no_grad():
        logits = nybble.from_pretrained(STORED / writer, device="cpu")(torch.arange(3, 8)[None]).logits
    assert error(logits, load_file(STORED / "logits.safetensors")[writer]) < 1e-4
