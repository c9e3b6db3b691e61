"""What the tests ask of a model that nybble loaded."""

import torch
from support import error

from nybble.torch import Experts, Linear

TOKENS = torch.arange(3, 23).view(2, 10)


@torch.no_grad()
def logits(model, tokens=TOKENS):
    return model(tokens.to(model.device)).logits


def count(model, kind=(Linear, Experts)):
    return sum(isinstance(module, kind) for module in model.modules())


def dequantized(model, dense):
    """`dense` with the weights of the model's 4-bit layers, which must be near its own."""

    def replace(parameter, matrices):
        weights = torch.stack([one.dequantize(torch.float32).cpu() for one in matrices])
        views = [one.reshape(parameter.shape) for one in (weights, weights.mT) if one.shape[1:] == parameter.shape[-2:]]
        nearest = min(views, key=lambda one: float((one - parameter.detach()).norm()))
        assert not parameter.any() or error(nearest, parameter) < 0.2
        parameter.data = nearest

    for name, module in model.named_modules():
        if isinstance(module, Linear):
            replace(dense.get_submodule(name).weight, [module.packed()])
        elif hasattr(module, "packed"):
            replace(dense.get_parameter(name), map(module.packed().expert, range(module.packed().experts)))
    return dense
