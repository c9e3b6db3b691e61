import copy
import dataclasses
import io
import pickle

import pytest
import torch
from safetensors.torch import save_file
from support import KINDS, SQUARED_RELU, dense_block, error, make_experts, matrix_of, route, squared_relu

import nybble
from nybble.torch import Experts, Linear
from nybble.torch._blobs import attach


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


def test_operators_pass_opcheck(device):
    layer = Linear(matrix_of(), device=device)
    x, bias = (torch.randn(shape, device=device, requires_grad=True) for shape in ((2, 3, 256), (44,)))
    torch.library.opcheck(torch.ops.nybble.linear, (x, layer.weight, layer._descriptor, 44, bias, "", False, "fp8"))
    torch.library.opcheck(
        torch.ops.nybble.dequantized_product, (bias, None, layer.weight, layer._descriptor, 256, True)
    )
    experts = make_experts(device)[0]
    stacks = [part for w in (experts.gate_up_proj, experts.down_proj) for part in (w.weight, w._descriptor, None)]
    options = 64, experts.gate_up_proj._gate_text, True, False, "int16"
    torch.library.opcheck(
        torch.ops.nybble.expert_block, (x, *(one.view(2, 3, 2) for one in route(device, 6)), *stacks, *options)
    )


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


def test_a_compiled_graph_does_not_copy_the_blob(cuda):
    layer, x = Linear(matrix_of(n=8192, k=8192), device=cuda), torch.randn(1, 8192, device=cuda)
    compiled, before = torch.compile(layer, fullgraph=True, mode="reduce-overhead"), torch.cuda.memory_allocated()
    with torch.no_grad():
        for _ in range(4):
            assert torch.equal(compiled(x), layer(x))
    assert torch.cuda.memory_allocated() - before < layer.weight.nbytes / 2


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


@pytest.mark.parametrize("weights_on_input", [False, True])
def test_experts_without_a_gate_round_trip(weights_on_input, device):
    def make(seed):
        up, down = ([matrix_of(n=n, k=k, seed=seed + i) for i in range(3)] for n, k in ((63, 256), (256, 63)))
        return Experts(up, down, gate=SQUARED_RELU, weights_on_input=weights_on_input, device=device), up, down

    (experts, up, down), other = make(0), make(9)[0]
    x, routing = torch.randn(5, 256, device=device), route(device)
    y = experts(x, *routing)
    assert error(y, dense_block(x, up, down, *routing, squared_relu, weights_on_input)) < 2e-4
    other.load_state_dict(experts.state_dict())
    for twin in (
        other,
        pickle.loads(pickle.dumps(experts)),
        torch.compile(experts, fullgraph=True, backend="aot_eager"),
    ):
        assert torch.equal(twin(x, *routing), y)


def regrouped(matrix, group_index):
    return nybble.QuantizedMatrix(dataclasses.replace(matrix.arrays(), group_index=group_index.int().numpy()))


@pytest.mark.parametrize("kind", ["symmetric", "zero_points", "ragged", "offsets", "subscales"])
@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2), (2, 1, 0), (0, 0, 1)])
def test_each_expert_keeps_its_own_grouping(kind, order, device):
    plain = matrix_of(kind, n=128)
    shuffled = torch.randperm(256) // plain.arrays().group_size
    matrices = plain, regrouped(plain, shuffled), regrouped(plain, shuffled.clamp(1, 3))
    gate_up = [matrices[i] for i in order]
    experts, _, down = make_experts(device)
    experts.load_state_dict(Experts(gate_up, down).state_dict())
    for expert, matrix in enumerate(gate_up):
        weights = experts.gate_up_proj.packed().expert(expert).dequantize(torch.float32)
        assert torch.equal(weights.cpu(), matrix.dequantize(torch.float32))


def test_ids_far_outside_the_stack_add_nothing(device):
    ids = torch.tensor([[2**32], [2**32 + 1], [-(2**32)], [2**63 - 1], [-(2**63)]], device=device)
    assert not make_experts(device)[0](torch.randn(5, 256, device=device), ids, torch.ones(5, 1, device=device)).any()
    stack = nybble.pack_experts([matrix_of()] * 2, "cpu")
    assert not nybble.routed_matmul(torch.randn(5, 256).numpy(), stack, ids.cpu().numpy()).any()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_blob_is_read_early_only_until_torch_writes_to_it(mode, device):
    def is_declared(blob=None):
        return attach(layer.weight if blob is None else blob, layer._descriptor)._unchanged

    with mode():
        layer, other = Linear(matrix_of(), device=device), Linear(matrix_of(seed=1), device=device)
        assert is_declared()
        assert not is_declared(layer.weight.clone())
        layer.weight.copy_(other.weight)
        assert not is_declared()
        x = torch.randn(256, device=device)
        assert torch.equal(layer(x), other(x))
        layer.load_state_dict(other.state_dict())
        assert is_declared(layer.half().weight)
        layer.weight.data = other.weight.clone()
        assert not is_declared()


def test_another_layers_blob_is_refused(device):
    layer, x = Linear(matrix_of("zero_points"), device=device), torch.randn(256, device=device)
    layer.weight = Linear(matrix_of("act_order"), device=device).weight.clone()
    with pytest.raises(ValueError, match="do not belong together"):
        layer(x)
    layer = Linear(matrix_of("symmetric"), device=device)
    layer.weight = Linear(matrix_of("bf16"), device=device).weight
    with pytest.raises(ValueError, match="another descriptor"):
        layer(x)


def test_quantizes_a_dense_layer(device):
    dense = torch.nn.Linear(256, 40, device=device)
    x = torch.randn(8, 256, device=device)
    assert 0.01 < error(Linear.from_linear(dense, group_size=32)(x), dense(x)) < 0.1
