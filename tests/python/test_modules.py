import copy
import io

import pytest
import torch
from safetensors.torch import save_file
from support import KINDS, dense_block, error, matrix_of

import nybble
from nybble.torch import Experts, Linear


def make_experts(device, seed=0):
    gate_up = [matrix_of(n=128, seed=seed + i) for i in range(3)]
    down = [matrix_of(n=256, k=64, seed=seed + i) for i in range(3)]
    return Experts(gate_up, down, device=device), gate_up, down


def route(device, tokens=5):
    return torch.randint(0, 3, (tokens, 2), device=device), torch.rand(tokens, 2, device=device)


def test_gradients_are_those_of_the_dense_layer(device):
    matrix = matrix_of("act_order")
    layer = Linear(matrix, torch.randn(44), device=device).requires_grad_()
    x = torch.randn(2, 3, 256, device=device, requires_grad=True)
    y, dense = layer(x), torch.nn.functional.linear(x, matrix.dequantize(torch.float32).to(device), layer.bias)
    assert error(y, dense) < 1e-4
    seed = torch.randn_like(y)
    for ours, theirs in zip(*(torch.autograd.grad(one, (x, layer.bias), seed) for one in (y, dense)), strict=True):
        assert error(ours, theirs) < 1e-5
    with torch.no_grad():
        assert torch.equal(layer(x), y)


def test_what_has_no_gradient_says_so(device):
    x = torch.randn(5, 256, device=device, requires_grad=True)
    with pytest.raises(NotImplementedError, match="fused gate"):
        Linear(matrix_of(), gate=nybble.Gate(), device=device)(x).sum().backward()
    with pytest.raises(NotImplementedError, match="experts have no gradient"):
        make_experts(device)[0](x, *route(device)).sum().backward()


def test_operators_pass_opcheck(device):
    layer = Linear(matrix_of(), device=device)
    x, bias = (torch.randn(shape, device=device, requires_grad=True) for shape in ((2, 3, 256), (44,)))
    torch.library.opcheck(torch.ops.nybble.linear, (x, layer.weight, layer._descriptor, 44, bias, False))
    torch.library.opcheck(torch.ops.nybble.linear_backward, (bias.detach(), layer.weight, layer._descriptor, 256))
    experts = make_experts(device)[0]
    stacks = [part for w in (experts.gate_up_proj, experts.down_proj) for part in (w.weight, w._descriptor, None)]
    torch.library.opcheck(torch.ops.nybble.expert_block, (x.detach().view(6, 256), *route(device, 6), *stacks, False))


def test_compiles_to_one_graph(device):
    first, experts = Linear(matrix_of(n=256), torch.randn(256), device=device), make_experts(device)[0]

    def model(x, ids, weights):
        return experts(first(x), ids, weights)

    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead" if device == "cuda" else None)
    for tokens in (1, 5, 5, 5, 40):
        given = torch.randn(tokens, 256, device=device), *route(device, tokens)
        with torch.no_grad():
            assert torch.equal(compiled(*given), model(*given))
    x = torch.randn(3, 256, device=device, requires_grad=True)
    assert torch.equal(*(torch.autograd.grad(run(x), x, x)[0] for run in (torch.compile(first, fullgraph=True), first)))


def test_replays_in_a_cuda_graph(cuda):
    first, experts = Linear(matrix_of("act_order", n=256), device=cuda), make_experts(cuda)[0]
    given = torch.zeros(5, 256, device=cuda, dtype=torch.bfloat16), *route(cuda)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = experts(first(given[0]), *given[1:])
    for _ in range(3):
        for old, new in zip(given, (torch.randn(5, 256), *route(cuda)), strict=True):
            old.copy_(new)
        graph.replay()
        assert torch.equal(y, experts(first(given[0]), *given[1:]))


@pytest.mark.parametrize("kind", KINDS)
def test_state_moves_between_devices(kind, device, tmp_path):
    matrix = matrix_of(kind, n=43, k=250)
    layer = Linear(matrix, torch.randn(43), device=device)
    file = io.BytesIO()
    torch.save(layer.state_dict(), file)
    file.seek(0)
    other = Linear(matrix_of("symmetric", n=43, k=250, seed=1), torch.zeros(43))
    other.load_state_dict(torch.load(file, weights_only=True))
    assert torch.equal(other.packed().dequantize(torch.float32), matrix.dequantize(torch.float32))
    x = torch.randn(3, 250, device=device)
    assert torch.equal(other.to(device)(x), layer(x))
    assert error(layer.cpu()(x.cpu()), other(x)) < 1e-4


@pytest.mark.parametrize("kind", ["symmetric", "zero_points", "signed", "act_order", "bf16"])
def test_state_is_compressed_tensors(kind, device, tmp_path):
    matrix = matrix_of(kind, n=43)
    save_file(Linear(matrix, device=device).state_dict(prefix="proj."), tmp_path / "model.safetensors")
    checkpoint = nybble.Checkpoint(tmp_path)
    assert "compressed-tensors" in checkpoint.find("proj").format
    assert (checkpoint.layer("proj").dequantize() == matrix.dequantize()).all()


def test_copies_are_their_own(device):
    layer = Linear(matrix_of(), torch.randn(44), device=device)
    x = torch.randn(256, device=device)
    y, twin = layer(x), copy.deepcopy(layer)
    layer.weight.zero_()
    layer.bias.zero_()
    assert torch.equal(twin(x), y)
    assert error(twin.half()(x.half()), y) < 2e-3
    assert twin.bias.dtype == torch.float16


def test_wrong_state_is_refused():
    layer = Linear(matrix_of())
    with pytest.raises(RuntimeError, match=r"\(1, 45, 256\)"):
        layer.load_state_dict(Linear(matrix_of(n=45)).state_dict())
    with pytest.raises(RuntimeError, match="Missing.*weight_packed"):
        layer.load_state_dict(torch.nn.Linear(256, 44, bias=False).state_dict())


def test_experts_round_trip(device):
    experts, gate_up, down = make_experts("cpu")
    other = make_experts(device, seed=9)[0]
    other.load_state_dict(experts.state_dict())
    x, routing = torch.randn(5, 256, device=device), route(device)
    assert error(other(x, *routing), dense_block(x, gate_up, down, *routing)) < 2e-4
    assert torch.equal(copy.deepcopy(experts).to(device)(x, *routing), other(x, *routing))


def test_quantizes_a_dense_layer(device):
    dense = torch.nn.Linear(256, 40, device=device)
    x = torch.randn(8, 256, device=device)
    assert 0.01 < error(Linear.from_linear(dense, group_size=32)(x), dense(x)) < 0.1
