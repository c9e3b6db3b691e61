"""Each way to differentiate or batch a module gives what the dense layer does, or says why it cannot."""

from functools import partial

import pytest
import torch
from support import error, make_experts, matrix_of, route, squared_relu
from torch import func
from torch.autograd import forward_ad
from torch.nn.functional import gelu, silu

import nybble
from nybble.torch import Experts, Linear


@pytest.fixture(autouse=True)
def fresh_compiler():
    """It gives up for good on a function in which a transform has broken the graph."""
    yield
    torch.compiler.reset()


def tangent(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.flip(0)))).tangent


def gradient(function, x, **options):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(function(x).sin().sum(), x, **options)[0], x


def second_gradient(function, x):
    first, x = gradient(function, x, create_graph=True)
    return torch.autograd.grad(first.square().sum(), x)[0]


def loss_of(function):
    return lambda x: function(x).sin().sum()


TRANSFORMS = {
    "tangent": tangent,
    "tangent without gradients": torch.no_grad()(tangent),
    "gradient": lambda function, x: gradient(function, x)[0],
    "second gradient": second_gradient,
    "jvp": lambda function, x: func.jvp(function, (x,), (x.flip(0),))[1],
    "jvp of vmap": lambda function, x: func.jvp(func.vmap(function), (x,), (x.flip(0),))[1],
    "compiled jvp": lambda function, x: torch.compile(TRANSFORMS["jvp"], backend="aot_eager")(function, x),
    "grad": lambda function, x: func.grad(loss_of(function))(x),
    "grad of each": lambda function, x: func.vmap(func.grad(loss_of(function)))(x),
    "vmap": lambda function, x: func.vmap(function, in_dims=1)(x.T),
    "jacfwd": lambda function, x: func.jacfwd(function)(x[0]),
    "jacrev": lambda function, x: func.jacrev(function)(x[0]),
    "hessian": lambda function, x: func.hessian(loss_of(function))(x[0]),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_agree_with_the_dense_layer(name, device):
    matrix = matrix_of("act_order", k=64)
    layer, weights = Linear(matrix, torch.randn(44), device=device), matrix.dequantize(torch.float32).to(device)
    x = torch.randn(3, 64, device=device)
    assert error(TRANSFORMS[name](layer, x), TRANSFORMS[name](lambda x: x @ weights.T + layer.bias, x)) < 2e-4


def test_the_bias_has_a_tangent(device):
    layer, x = Linear(matrix_of(), torch.randn(44), device=device), torch.randn(3, 256, device=device)
    direction = torch.randn(44, device=device)
    y, moved = func.jvp(lambda bias: func.functional_call(layer, {"bias": bias}, x), (layer.bias.data,), (direction,))
    assert torch.equal(y, layer(x))
    assert torch.equal(moved, direction.expand(3, 44))


@pytest.mark.parametrize("name", ["tangent", "jvp", "compiled jvp"])
def test_gates_say_that_they_have_no_tangent(name, device):
    x, experts, routing = torch.randn(5, 256, device=device), make_experts(device)[0], route(device)
    for layer in (Linear(matrix_of(), gate=nybble.Gate(), device=device), lambda x: experts(x, *routing)):
        with pytest.raises(NotImplementedError, match="no tangent"):
            TRANSFORMS[name](layer, x)


GATES = [
    nybble.Gate(),
    nybble.Gate(activation="gelu"),
    nybble.Gate(rows="interleaved", activation="gelu_tanh"),
    nybble.Gate(rows="interleaved", activation="clamped_swiglu", limit=1.0),
    nybble.Gate(rows="ungated", activation="squared_relu"),
]


def apply_gate(gate, sums):
    parts = {"halves": sums.chunk(2, -1), "interleaved": (sums[..., ::2], sums[..., 1::2]), "ungated": (sums, 1)}
    g, u = parts[gate.rows]
    if gate.activation == "clamped_swiglu":
        g = g.clamp(max=gate.limit)
        return g * (g * gate.sharpness).sigmoid() * (u.clamp(-gate.limit, gate.limit) + 1)
    functions = {"silu": silu, "gelu": gelu, "gelu_tanh": partial(gelu, approximate="tanh")}
    return functions.get(gate.activation, squared_relu)(g) * u


def assert_same_gradients(y, dense, leaves):
    seed = torch.randn_like(y)
    for ours, theirs in zip(*(torch.autograd.grad(one, leaves, seed) for one in (y, dense)), strict=True):
        assert error(ours, theirs) < 1e-4


@pytest.mark.parametrize("gate", GATES)
def test_a_gate_has_the_gradients_of_its_formula(gate, device):
    matrix = matrix_of("act_order", k=64)
    layer = Linear(matrix, torch.randn(44), gate=gate, device=device, activations="f32").requires_grad_()
    x, weights = torch.randn(3, 64, device=device, requires_grad=True), matrix.dequantize(torch.float32).to(device)

    def dense(x):
        return apply_gate(gate, x @ weights.T + layer.bias)

    assert_same_gradients(layer(x), dense(x), (x, layer.bias))
    for name in ("second gradient", "grad of each", "jacrev"):
        assert error(TRANSFORMS[name](layer, x), TRANSFORMS[name](dense, x)) < 3e-4


@pytest.mark.parametrize("gate", GATES[::2])
@pytest.mark.parametrize("weights_on_input", [False, True])
def test_experts_have_the_gradients_of_dense_ones(gate, weights_on_input, device):
    n = 32 if gate.rows == "ungated" else 64
    stacks = [[matrix_of(n=n, k=k, seed=seed) for seed in range(4)] for n, k in ((n, 96), (96, 32))]
    biases = {"gate_up_bias": torch.randn(4, n), "down_bias": torch.randn(4, 96)}
    experts = Experts(*stacks, **biases, gate=gate, weights_on_input=weights_on_input, device=device).requires_grad_()
    first, down = (torch.stack([one.dequantize(torch.float32) for one in stack]).to(device) for stack in stacks)
    x = torch.randn(2, 5, 96, device=device, requires_grad=True)
    ids, weights = torch.randint(-1, 3, (2, 5, 3), device=device), torch.rand(2, 5, 3, device=device)
    ids[0, 0, 0] = 2**40
    exists = (ids >= 0) & (ids < 4)

    def dense(x, weights):
        own, weights = ids * exists, torch.where(exists, weights, 0)[..., None]
        inputs = x[..., None, :] * (weights if weights_on_input else torch.ones_like(weights))
        hidden = apply_gate(gate, (first[own] @ inputs[..., None])[..., 0] + experts.gate_up_proj.bias[own])
        pairs = (down[own] @ hidden[..., None])[..., 0] + experts.down_proj.bias[own]
        return (pairs * (exists[..., None] if weights_on_input else weights)).sum(-2)

    weights[0, 0, 0] = float("nan")
    leaves = x, weights.requires_grad_(), *experts.parameters()
    assert_same_gradients(experts(x, ids, weights), dense(x, weights), leaves)
    compiled = torch.compile(experts, fullgraph=True, backend="aot_eager")
    assert_same_gradients(compiled(x, ids, weights), dense(x, weights), leaves)
    grad = TRANSFORMS["grad"]
    assert error(grad(lambda x: experts(x, ids, weights), x), grad(lambda x: dense(x, weights), x)) < 3e-4


@pytest.mark.parametrize("name", ["tangent", "jvp"])
def test_bare_and_exported_products_refuse_tangents(name, device):
    layer, x = Linear(matrix_of(), device=device), torch.randn(3, 256, device=device)
    packed = layer.packed()
    for product in (torch.export.export(layer, (x,)).module(), lambda x: nybble.matmul(x, packed)):
        with pytest.raises(NotImplementedError, match="gives no tangent"):
            TRANSFORMS[name](product, x)


def test_vmap_takes_the_inputs_of_experts_but_no_layers_own_tensors(device):
    x, experts, (ids, weights) = torch.randn(4, 5, 256, device=device), make_experts(device)[0], route(device)
    each = torch.stack([experts(one, ids, weights) for one in x])
    assert error(func.vmap(experts, (0, None, None))(x, ids, weights), each) < 1e-4
    layer = Linear(matrix_of(), torch.randn(44), device=device)
    with pytest.raises(NotImplementedError, match="not their weights or bias"):
        func.vmap(lambda bias: func.functional_call(layer, {"bias": bias}, x))(torch.randn(2, 44, device=device))


def test_a_bare_product_fails_a_backward_pass_that_it_would_leave_short(device):
    w = nybble.pack(matrix_of(n=256), device)
    x = torch.randn(3, 256, device=device, requires_grad=True)
    y = nybble.matmul(x, w)
    assert torch.equal(y, nybble.matmul(x.detach(), w))
    with pytest.raises(RuntimeError, match="has no gradient"):
        (x + y).sum().backward()


def test_functional_call_refuses_weights_that_it_would_ignore():
    layer, other = (nybble.torch.Linear(matrix_of(seed=seed)) for seed in (0, 1))
    with pytest.raises(AttributeError, match="use load_state_dict"):
        func.functional_call(layer, other.state_dict(), torch.randn(2, 256))
