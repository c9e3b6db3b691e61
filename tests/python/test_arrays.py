"""The plain functions, on NumPy arrays and torch tensors."""

import dataclasses
import os
import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support import KINDS, SQUARED_RELU, dense_block, error, matrix_of, route, squared_relu
from torch.utils._python_dispatch import TorchDispatchMode

import nybble


def test_needs_only_numpy():
    program = (
        "import sys, numpy as np, nybble\n"
        "w = nybble.pack(nybble.quantize(np.ones((3, 32), np.float32)), 'cpu')\n"
        "assert np.allclose(nybble.matmul(np.ones(32, np.float32), w), 32, rtol=1e-2)\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("imported", ["before", "after"])
def test_a_child_that_is_forked_after_torch_used_threads_multiplies(imported):
    program = (
        f"import os, signal, numpy as np, torch{', nybble' if imported == 'before' else ''}\n"
        "torch.set_num_threads(2)\n"
        "torch.ones(1 << 22).sum()\n"
        "if os.fork() == 0:\n"
        "    signal.alarm(60)\n"
        "    import nybble\n"
        "    w = nybble.pack(nybble.quantize(np.ones((1024, 1024), np.float32)), 'cpu')\n"
        "    os._exit(0 if np.allclose(nybble.matmul(np.ones(1024, np.float32), w), 1024) else 1)\n"
        "assert os.wait()[1] == 0"
    )
    subprocess.run([sys.executable, "-c", program], check=True, env=os.environ | {"OMP_NUM_THREADS": "2"})


def test_the_command_is_the_program():
    assert nybble.__version__ in subprocess.check_output([sys.executable, "-m", "nybble", "--version"], text=True)


def test_arrays_mean_what_they_say():
    arrays = nybble.Arrays(3, np.array([[0x1F, 0x08]], np.uint8), np.array([[0.5]], np.float32))
    assert nybble.QuantizedMatrix(arrays).dequantize().tolist() == [[3.5, -3.5, 0]]
    with pytest.raises(ValueError, match=r"codes is uint8 \(1, 2\); it must be uint8 \(1, 3\)"):
        nybble.QuantizedMatrix(dataclasses.replace(arrays, k=5))
    with pytest.raises(ValueError, match="group_index is int64"):
        nybble.QuantizedMatrix(dataclasses.replace(arrays, group_index=np.zeros(3, np.int64)))


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_multiplies_and_comes_back(kind, device):
    matrix = matrix_of(kind)
    w = nybble.pack(matrix, device)
    weights = matrix.dequantize(torch.float32)
    assert torch.equal(w.dequantize(torch.float32).cpu(), weights)
    assert torch.equal(pickle.loads(pickle.dumps(w.unpack())).dequantize(torch.float32), weights)
    for dtype, bound in ((torch.float32, 1e-4), (torch.float16, 4e-4), (torch.bfloat16, 3e-3)):
        x = torch.randn(2, 3, matrix.k, dtype=dtype, device=device)
        y = nybble.matmul(x, w)
        assert y.dtype == dtype
        assert error(y, x.cpu().double() @ weights.double().T) < bound


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_any_layout_of_x_gives_the_same_bits(convert):
    w = nybble.pack(matrix_of(), "cpu")
    wide = convert(np.random.default_rng(0).standard_normal((4, 6, 513), np.float32))
    for x in (wide[..., 1:257], wide[:, ::2, :256], wide[..., 1::2], wide[0, 0, :256], wide[:0, :, :256]):
        y = nybble.matmul(x, w)
        assert type(y) is type(x)
        assert y.shape == (*x.shape[:-1], w.n)
        assert np.array_equal(y, nybble.matmul(np.array(x.tolist(), np.float32).reshape(x.shape), w))


def test_the_epilogue_writes_into_a_view(device):
    matrix = matrix_of()
    x, bias, wide = (torch.randn(shape, device=device) for shape in ((5, 256), (44,), (5, 50)))
    out, rest = wide[:, :44], wide[:, 44:].clone()
    wanted = 2 * x @ matrix.dequantize(torch.float32).to(device).T + 0.5 * out + bias
    assert nybble.matmul(x, nybble.pack(matrix, device), bias=bias, alpha=2, beta=0.5, c=out, out=out) is out
    assert error(out, wanted) < 1e-4
    assert torch.equal(wide[:, 44:], rest)


@pytest.mark.parametrize("where", ["numpy", "torch"])
def test_experts(where, device):
    if (where, device) == ("numpy", "cuda"):
        device = "cpu"
    gate_up = [matrix_of(n=128, seed=seed) for seed in range(3)]
    down = [matrix_of(n=256, k=64, seed=seed) for seed in range(3)]
    layer = nybble.ExpertLayer(
        nybble.pack_experts(gate_up, device, gate=nybble.Gate()), nybble.pack_experts(down, device)
    )
    given = torch.randn(2, 4, 256), torch.randint(-1, 4, (2, 4, 2)), torch.rand(2, 4, 2)
    x, ids, weights = (one.numpy() if where == "numpy" else one.to(device) for one in given)
    y = nybble.expert_block(x, layer, ids, weights)
    assert error(y, dense_block(x, gate_up, down, ids, weights)) < 2e-4
    hidden = nybble.routed_matmul(x, layer.gate_up, ids)
    assert hidden.shape == (2, 4, 2, 64)
    assert (nybble.routed_matmul(hidden, layer.down, ids, weights) == y).all()
    assert nybble.expert_block(x[:0], layer, ids[:0], weights[:0]).shape == (0, 4, 256)


def ungated_layer(device):
    up = [matrix_of(n=63, seed=seed) for seed in range(3)]
    down = [matrix_of(n=256, k=63, seed=seed) for seed in range(3)]
    return (
        nybble.ExpertLayer(nybble.pack_experts(up, device, gate=SQUARED_RELU), nybble.pack_experts(down, device)),
        up,
        down,
    )


@pytest.mark.parametrize("weights_on_input", [False, True])
def test_experts_without_a_gate(weights_on_input, device):
    layer, up, down = ungated_layer(device)
    x, routing = torch.randn(5, 256, device=device), route(device)
    y = nybble.expert_block(x, layer, *routing, weights_on_input=weights_on_input)
    assert error(y, dense_block(x, up, down, *routing, squared_relu, weights_on_input)) < 2e-4
    hidden = nybble.matmul(x, layer.gate_up.expert(1))
    assert error(hidden, squared_relu(x.cpu() @ up[1].dequantize(torch.float32).T)) < 2e-4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_weights_on_the_input_round_as_torch_does(dtype, device):
    w = ungated_layer(device)[0].gate_up
    x, (ids, weights) = torch.randn(5, 256, dtype=dtype, device=device), route(device)
    weights = weights.to(dtype)
    weighted = x[:, None] * weights[..., None]
    y = nybble.routed_matmul(x, w, ids, weights, weights_on_input=True)
    assert torch.equal(y, nybble.routed_matmul(weighted, w, ids, torch.ones_like(weights)))


def test_a_call_with_int64_ids_and_out_runs_no_operator_on_them(device):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            operators.append(operator)
            return operator(*args, **kwargs or {})

    layer, operators = ungated_layer(device)[0], []
    x, out, (ids, weights) = torch.randn(5, 256, device=device), torch.empty(5, 256, device=device), route(device)
    with Recorder():
        nybble.expert_block(x, layer, ids, weights, out=out)
    assert operators == [torch.ops.aten.new_empty.default]  # the scratch
    assert torch.equal(out, nybble.expert_block(x, layer, ids.int(), weights))


@pytest.mark.parametrize("where", ["numpy", "torch"])
@pytest.mark.parametrize("is_block", [False, True])
def test_routed_calls_write_into_a_view(is_block, where, device):
    layer = ungated_layer("cpu" if where == "numpy" else device)[0]
    multiply, w, n = (nybble.expert_block, layer, 256) if is_block else (nybble.routed_matmul, layer.gate_up, 63)
    given = torch.randn(5, 256), torch.randn(5, 300), *route("cpu")
    x, wide, ids, weights = (one.numpy() if where == "numpy" else one.to(device) for one in given)
    out, rest = wide[:, :n], wide[:, n:] + 0
    wanted = 2 * multiply(x, w, ids, weights) + 0.5 * out
    assert multiply(x, w, ids, weights, alpha=2, beta=0.5, c=out, out=out) is out
    assert (out == wanted).all()
    assert (wide[:, n:] == rest).all()
    for tokens in (0, 4):
        with pytest.raises(ValueError, match=f"it must be {tokens} x {n}"):
            multiply(x[:tokens], w, ids[:tokens], weights[:tokens], out=out)
    with pytest.raises(ValueError, match="there is no c"):
        multiply(x, w, ids, weights, beta=1)
    with pytest.raises(ValueError, match="no weights"):
        multiply(x, w, ids, weights_on_input=True)


def test_errors_name_their_cause():
    matrix = matrix_of()
    w = nybble.pack(matrix, "cpu")
    x = np.zeros((2, 256), np.float32)
    for call, kind, words in [
        (lambda: nybble.matmul(x[:, :100], w), ValueError, "256 inputs"),
        (lambda: nybble.matmul(x.astype(np.int32), w), TypeError, "int32"),
        (lambda: nybble.matmul(x.astype(np.float64), w), ValueError, "f64"),
        (lambda: nybble.matmul([0.0] * 256, w), TypeError, "x is a list"),
        (lambda: nybble.matmul(x, matrix), TypeError, r"pack\(\)"),
        (lambda: nybble.matmul(torch.zeros(256, device="meta"), w), ValueError, "x is on meta"),
        (lambda: nybble.matmul(x, w, bias=torch.zeros(44)), TypeError, "the bias is a Tensor"),
        (lambda: nybble.matmul(x, w, out=np.zeros((44, 2), np.float32).T), ValueError, "contiguous"),
        (lambda: nybble.matmul(x, w, activations="int4"), ValueError, "int16, int8, f32"),
        (lambda: nybble.routed_matmul(x, w, np.zeros((3, 1), np.int32)), ValueError, "a row for each token"),
        (lambda: nybble.pack(x, "cpu"), TypeError, r"quantize\(\)"),
        (lambda: nybble.QuantizedMatrix(x), TypeError, r"quantize\(\)"),
        (lambda: nybble.pack_experts([matrix, matrix], "cpu").unpack(), ValueError, "a stack of 2"),
        (lambda: nybble.pack(matrix, "cpu", gate=nybble.Gate(limit=3)), ValueError, "only the clamped"),
        (lambda: nybble.pack(matrix, "cpu:first"), ValueError, "use 'cpu'"),
        (lambda: nybble.pack(matrix, "mps"), ValueError, "use 'cpu'"),
        (lambda: nybble.pack(matrix, "cuda:99"), RuntimeError, "cuda"),
        (lambda: nybble.quantize(x, group_size=20), ValueError, "multiple of 16"),
        (lambda: nybble.Checkpoint("no/such/model"), FileNotFoundError, "no/such/model"),
    ]:
        with pytest.raises(kind, match=words):
            call()


def test_checkpoints(tmp_path):
    matrix = matrix_of()
    layer = nybble.torch.Linear(matrix, torch.arange(44.0))
    norm, counts = torch.randn(2, 3, 5).bfloat16(), torch.tensor([2**40, -1])
    save_file({**layer.state_dict(prefix="layer."), "norm": norm, "counts": counts}, tmp_path / "model.safetensors")
    checkpoint = nybble.Checkpoint(tmp_path)
    assert {entry.name: entry.kind for entry in checkpoint.entries()} == {
        "layer": "layer",
        "norm": "dense",
        "counts": "dense",
    }
    assert np.array_equal(checkpoint.layer("layer").dequantize(), matrix.dequantize())
    assert checkpoint.bias("layer").tolist() == list(range(44))
    assert torch.equal(checkpoint.read_tensor("norm", torch.bfloat16), norm)
    assert checkpoint.read_tensor("counts").tolist() == counts.tolist()
    assert torch.equal(checkpoint.read_tensor("counts", torch.bfloat16), counts)
    with pytest.raises(LookupError, match="other"):
        checkpoint.layer("other")


def test_a_product_releases_the_gil():
    w = nybble.pack(matrix_of(n=2048, k=2048), "cpu")
    x, out = np.ones((2048, 2048), np.float32), np.full((2048, 2048), np.nan, np.float32)
    worker = threading.Thread(target=nybble.matmul, args=(x, w), kwargs={"out": out})
    worker.start()
    saw_it_half_written = False
    while worker.is_alive() and not saw_it_half_written:
        saw_it_half_written = not np.isnan(out[0, 0]) and np.isnan(out[-1, -1])
        os.sched_yield()
    worker.join()
    assert saw_it_half_written


def test_cuda_memory_and_stream_are_torchs(cuda):
    before = torch.cuda.memory_allocated()
    w = nybble.pack(matrix_of(n=1024, k=1024), cuda)
    assert torch.cuda.memory_allocated() - before >= 1024 * 512
    x = torch.zeros(3, 1024, device=cuda)
    wanted = nybble.matmul(x + 1, w)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        assert torch.equal(nybble.matmul(x.fill_(1), w), wanted)
    with pytest.raises(ValueError, match="x is on cpu; it must be on cuda:0"):
        nybble.matmul(x.cpu(), w)
    with pytest.raises(ValueError, match="x is on cuda:0; it must be on cpu"):
        nybble.matmul(x, nybble.pack(matrix_of(k=1024), "cpu"))
