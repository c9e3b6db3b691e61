"""Tokens per second of a model of Llama-3-8B's shape with random weights, decoding under a CUDA graph.

Only the layers' products differ between the kernels. The embedding and the head are bf16.
"""

import time
from functools import partial

import torch
from graphs import microseconds
from models import MODELS
from peers import KERNELS, Product, Weights
from torch import Tensor
from torch.nn import functional

import nybble

LAYERS, HIDDEN, HEADS, KEY_HEADS, HEAD, VOCABULARY = 32, 4096, 32, 8, 128, 128256
CONTEXT = 512  # every step attends to this many tokens


def with_activation(product: Product) -> Product:
    def gated(x: Tensor) -> Tensor:
        gate, up = product(x).chunk(2, dim=-1)
        return functional.silu(gate) * up

    return gated


class Model:
    def __init__(self, kernel: str, weights: list[Weights], embedding: Tensor, head: Tensor) -> None:
        make = KERNELS[kernel]
        qkv, output, gate_up, down = weights

        def make_gated() -> Product:
            if kernel == "nybble":
                return nybble.torch.Linear(gate_up.matrix, device="cuda", gate=nybble.Gate())
            return with_activation(make(gate_up))

        self.layers = [(make(qkv), make(output), make_gated(), make(down)) for _ in range(LAYERS)]
        self.embedding, self.head = embedding, head
        self.norm = torch.ones(HIDDEN, dtype=torch.bfloat16)
        self.turns = torch.exp(1j * (CONTEXT - 1) * 500000 ** -(torch.arange(0, HEAD, 2) / HEAD))

    def logits(self, tokens: Tensor, caches: Tensor) -> Tensor:
        x = self.embedding[tokens]
        for (qkv, output, gated, down), (keys, values) in zip(self.layers, caches, strict=True):
            heads = qkv(functional.rms_norm(x, (HIDDEN,), self.norm)).view(len(x), -1, HEAD)
            pairs = torch.view_as_complex(heads[:, : HEADS + KEY_HEADS].float().unflatten(-1, (-1, 2)))
            turned = torch.view_as_real(pairs * self.turns).flatten(-2).bfloat16()
            keys[:, :, -1], values[:, :, -1] = turned[:, HEADS:], heads[:, HEADS + KEY_HEADS :]
            attended = functional.scaled_dot_product_attention(
                turned[:, :HEADS].unflatten(1, (KEY_HEADS, -1)), keys, values
            )
            x = x + output(attended.reshape(len(x), HIDDEN))
            x = x + down(gated(functional.rms_norm(x, (HIDDEN,), self.norm)))
        return functional.linear(functional.rms_norm(x, (HIDDEN,), self.norm), self.head)

    def step(self, tokens: Tensor, caches: Tensor) -> None:
        tokens.copy_(self.logits(tokens, caches).argmax(-1))


def host_microseconds(product: Product, x: Tensor) -> float:
    """The least of several runs, each too short to fill the queue of launches."""
    calls, runs = 200, []
    for _ in range(20):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            product(x)
        runs.append((time.perf_counter() - start) * 1e6 / calls)
    return min(runs)


def main() -> None:
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    weights = [Weights(n, k) for n, k in MODELS["llama-8b"].layer_shapes()]
    for m in (1, 16):
        x = torch.randn(m, HIDDEN, dtype=torch.bfloat16, device="cuda")
        ours, theirs = (host_microseconds(KERNELS[name](weights[1]), x) for name in ("nybble", "cuBLAS"))
        print(f"An eager call of {m} rows holds the host for {ours:.1f} us, and functional.linear for {theirs:.1f}")

    torch.set_default_device("cuda")
    embedding, head = torch.randn(2, VOCABULARY, HIDDEN, dtype=torch.bfloat16)
    models = {name: Model(name, weights, embedding, head) for name in ("cuBLAS", "tinygemm", "nybble")}
    print(f"{'batch':>5} {'kernel':9} {'tokens/s':>8} {'over bf16':>9} {'logits differ':>13}")
    for batch in (1, 16):
        tokens = torch.randint(0, VOCABULARY, (batch,))
        caches = torch.randn(LAYERS, 2, batch, KEY_HEADS, CONTEXT, HEAD, dtype=torch.bfloat16)
        logits = [model.logits(tokens, caches).float() for model in models.values()]
        times = microseconds([partial(model.step, tokens, caches) for model in models.values()], 2)
        for name, own, step in zip(models, logits, times, strict=True):
            difference = (own - logits[0]).norm() / logits[0].norm()
            print(f"{batch:5} {name:9} {batch * 1e6 / step:8.0f} {times[0] / step:9.2f} {difference:13.1e}")


if __name__ == "__main__":
    main()
