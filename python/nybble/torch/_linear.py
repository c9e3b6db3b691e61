from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from nybble._frameworks import Array
from nybble._matrix import QuantizedMatrix, quantize
from nybble._packed import Gate
from nybble._products import Activations, checked_activations, matmul
from nybble.torch._blobs import attach
from nybble.torch._derivatives import call, is_transformed
from nybble.torch._module import PackedModule


class Linear(PackedModule, torch.nn.Linear):
    """A `torch.nn.Linear` whose weights have 4 bits and are frozen. It has derivatives in x and the bias."""

    def __init__(
        self,
        matrix: QuantizedMatrix,
        bias: Array | None = None,
        *,
        device: str | torch.device = "cpu",
        gate: Gate | None = None,
        batch_invariant: bool = False,
        activations: Activations = "int16",
    ) -> None:
        super().__init__([matrix], bias, gate, device, is_stack=False)
        self.in_features = matrix.k
        self.out_features = self.packed().outputs
        self.batch_invariant = batch_invariant
        self.activations = checked_activations(activations)

    @staticmethod
    def from_linear(linear: torch.nn.Linear, **options: Any) -> Linear:
        """Quantizes a layer, with the options of `nybble.quantize`, and leaves the result on its device."""
        return Linear(quantize(linear.weight, **options), linear.bias, device=linear.weight.device)

    def reset_parameters(self) -> None:
        """Quantized weights have no initial values to go back to."""

    def forward(self, input: Tensor) -> Tensor:
        # Module.__getattr__ and the dispatcher would together take longer than the launch.
        is_parametrized = "bias" not in self._parameters
        bias = self.bias if is_parametrized else self._parameters["bias"]
        return self._multiply(input, bias, self.batch_invariant, self.activations)

    def _multiply(self, input: Tensor, bias: Tensor | None, batch_invariant: bool, activations: Activations) -> Tensor:
        blob = self.weight
        records = torch.is_grad_enabled()
        if not is_transformed() and _is_eager(input) and not (records and bias is not None and bias.requires_grad):
            if not (records and input.requires_grad):
                w = attach(blob, self._descriptor)
                return matmul(input, w, bias=bias, batch_invariant=batch_invariant, activations=activations)
            if self.gate is None:
                given = {"bias": bias, "batch_invariant": batch_invariant, "activations": activations}
                y: Tensor = _FrozenProduct.apply(input, blob, self._descriptor, given)
                return y
        options = self._gate_text, batch_invariant, activations
        return call("linear", input, blob, self._descriptor, self.out_features, bias, *options)

    def dequantize(self) -> Tensor:
        """The weights in float32, with all the rows of a gate."""
        weights: Tensor = self.packed().dequantize(torch.float32)
        return weights

    @property
    def W_q(self) -> Tensor:
        """PEFT calls `dequantize` on a layer that has this, and would otherwise take the blob for the weights."""
        return self.weight


def _is_eager(x: Tensor) -> bool:
    """Whether nothing but autograd is recording this call."""
    if torch.compiler.is_compiling() or type(x) is not Tensor or torch._C._len_torch_dispatch_stack() > 0:
        return False
    return not (torch._C._is_tracing() or x.is_meta)


class _FrozenProduct(torch.autograd.Function):
    """The usual product of fine-tuning. A step is bound by the host, where the operator's rules take far longer."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, blob: Tensor, descriptor: str, options: dict[str, Any]) -> Tensor:
        ctx.matrix, ctx.inputs = (blob, descriptor), x.shape[-1]
        return matmul(x, attach(blob, descriptor), **options)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if _is_eager(gradient) and not torch.is_autocast_enabled(gradient.device.type):
            return gradient @ attach(*ctx.matrix).dequantize(gradient.dtype), None, None, None
        return call("dequantized_product", gradient, None, *ctx.matrix, ctx.inputs, True), None, None, None
