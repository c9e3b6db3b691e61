"""Each way to differentiate or batch a module gives what the dense layer does, or says why it cannot."""

import pytest
import torch
from support import error, make_experts, matrix_of, route
from torch import func
from torch.autograd import forward_ad

import nybble
from nybble.torch import Linear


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


@pytest.mark.parametrize("name", ["tangent", "gradient", "jvp", "grad", "compiled jvp"])
def test_gates_say_that_they_have_no_derivative(name, device):
    x, experts, routing = torch.randn(5, 256, device=device), make_experts(device)[0], route(device)
    for gate in (nybble.Gate(), nybble.Gate(rows="ungated")):
        with pytest.raises(NotImplementedError, match="fused gate"):
            TRANSFORMS[name](Linear(matrix_of(), gate=gate, device=device), x)
    with pytest.raises(NotImplementedError, match="experts"):
        TRANSFORMS[name](lambda x: experts(x, *routing), x)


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
