"""FP8 activations. Only CUDA takes them, and from compute capability 8.9."""

import pytest
import torch
from model_files import MIXTRAL, tiny_model
from support import error, make_experts, matrix_of, route

import nybble
from nybble.torch import Experts, Linear


def assert_rounded_where_possible(y, default, device, most=4.5e-2):
    if device == "cuda" and torch.cuda.get_device_capability() >= (8, 9):
        assert 1e-2 < error(y, default) < most
    else:
        assert torch.equal(y, default)


def test_matmul_and_linear_take_the_option(device):
    matrix, x = matrix_of(), torch.randn(3, 50, 256, device=device)
    w = nybble.pack(matrix, device)
    y = nybble.matmul(x, w, batch_invariant=True, activations="fp8")
    assert_rounded_where_possible(y, nybble.matmul(x, w, batch_invariant=True), device)

    layer = Linear(matrix, device=device, batch_invariant=True, activations="fp8")
    assert torch.equal(layer(x), y)
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), y)
    recorded = layer(x.requires_grad_())
    assert torch.equal(recorded, y)
    recorded.sum().backward()
    assert error(x.grad[0, 0], matrix.dequantize(torch.float32).sum(0).to(device)) < 1e-5


def test_a_product_that_cannot_take_it_runs_without(device):
    w, x = nybble.pack(matrix_of(n=2, k=2**17 + 32), device), torch.randn(2, 2**17 + 32, device=device).bfloat16()
    y = nybble.matmul(x, w, batch_invariant=True, activations="fp8")
    assert torch.equal(y, nybble.matmul(x, w, batch_invariant=True))


def test_experts_take_the_option(device):
    experts = make_experts(device)[0]
    experts.batch_invariant = True
    call = torch.randn(40, 256, device=device), *route(device, 40)
    default = experts(*call)
    experts.activations = "fp8"
    assert_rounded_where_possible(experts(*call), default, device, most=9e-2)


@pytest.mark.filterwarnings("ignore:.*dequantized copy")
def test_a_model_gives_it_to_every_layer_and_does_not_save_it(device, tmp_path):
    def activations_of(model):
        return {module.activations for module in model.modules() if isinstance(module, (Linear, Experts))}

    tiny_model("mixtral", **MIXTRAL).save_pretrained(tmp_path / "dense")
    model = nybble.from_pretrained(tmp_path / "dense", device=device, head_bits=8, activations="fp8")
    assert activations_of(model) == {"fp8"}
    assert model(torch.randint(0, 50, (4, 30), device=device)).logits.isfinite().all()
    fused = nybble.from_pretrained(tmp_path / "dense", device=device, fuse=True, activations="fp8")
    assert activations_of(fused) == {"fp8"}
    model.save_pretrained(tmp_path / "saved")
    assert activations_of(nybble.from_pretrained(tmp_path / "saved", device=device)) == {"int16"}


@pytest.mark.parametrize("rows", [1, 600])
@pytest.mark.parametrize("scales_shape", [(2, -1, 1), (2, -1), ()])
def test_takes_an_x_that_is_fp8_already(cuda, rows, scales_shape):
    matrix = matrix_of()
    x = (torch.randn(2, rows, 256, device=cuda) * 50).to(torch.float8_e4m3fn)
    scales = torch.rand((2, rows, 1) if scales_shape else (), device=cuda)
    wanted = x.float() * scales @ matrix.dequantize(torch.float32).T.to(cuda)
    for batch_invariant in (False, True):
        y = nybble.matmul(
            x, nybble.pack(matrix, cuda), x_scales=scales.view(scales_shape), batch_invariant=batch_invariant
        )
        assert y.dtype == torch.bfloat16
        assert error(y, wanted) < 3.5e-2


def test_refuses_what_does_not_fit():
    w, x = nybble.pack(matrix_of(), "cpu"), torch.randn(3, 256)
    with pytest.raises(ValueError, match="no x_scales"):
        nybble.matmul(x.to(torch.float8_e4m3fn), w)
    with pytest.raises(ValueError, match="give one for each row"):
        nybble.matmul(x.expand(2, 3, 256).to(torch.float8_e4m3fn), w, x_scales=torch.ones(3, 2))
    with pytest.raises(NotImplementedError, match="only CUDA"):
        nybble.matmul(x.to(torch.float8_e4m3fn), w, x_scales=torch.ones(3))
    with pytest.raises(ValueError, match="only an e4m3 x"):
        nybble.matmul(x, w, x_scales=torch.ones(3))
    with pytest.raises(ValueError, match="int16, int8, f32, fp8"):
        Linear(matrix_of(), activations="e4m3")
    with pytest.raises(ValueError, match="int16, int8, f32, fp8"):
        nybble.NybbleConfig(activations="FP8")
