"""One step of decoding as a CUDA graph."""

from __future__ import annotations

import contextlib
import functools
import gc
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nybble._transformers.generation.cache import FixedCache
from nybble._transformers.generation.twin import make_twin

MASK = "attention_mask"


@functools.cache
def _stream_beside(stream: Any) -> Any:
    """cuBLAS keeps a workspace for each stream. Graphs that share one must not run at the same time."""
    return torch.cuda.Stream(stream.device)  # type: ignore[no-untyped-call]


@contextlib.contextmanager
def _guarding_capture() -> Iterator[None]:
    """Code that waits for the GPU raises before it can spoil the capture, as collecting another graph would too."""
    before, collects = torch.cuda.get_sync_debug_mode(), gc.isenabled()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode|The CUDA Graph is empty")
        torch.cuda.set_sync_debug_mode("error")
        gc.disable()
        try:
            yield
        finally:
            if collects:
                gc.enable()
            torch.cuda.set_sync_debug_mode(before)


class _FilledScalars(TorchFunctionMode):
    """transformers makes some constants with `torch.tensor`, whose copy from the host cannot be captured."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if function is torch.tensor and len(arguments) == 1 and type(arguments[0]) in (int, float):
            return torch.full((), *arguments, **options or {})
        return function(*arguments, **options or {})


class Recorder:
    """Captures graphs of which only the latest is replayed, so they can all take the same memory."""

    def __init__(self) -> None:
        self._latest: Any = None

    @staticmethod
    def serves(device: torch.device) -> bool:
        return device.type == "cuda" and not torch.cuda.is_current_stream_capturing()

    @staticmethod
    def circumstances(device: torch.device) -> Any:
        return torch.cuda.current_stream(device)

    @staticmethod
    def may_keep(size: int, device: torch.device) -> bool:
        """Between calls, when the user may need the memory for other work."""
        return bool(size <= torch.cuda.get_device_properties(device).total_memory / 50)

    def record(self, step: Callable[[], Any], device: torch.device) -> tuple[Callable[[], None], Any]:
        """Gives what replays the step, and the outputs that this fills."""
        caller = torch.cuda.current_stream(device)
        stream, graph = _stream_beside(caller), torch.cuda.CUDAGraph()
        stream.wait_stream(caller)
        try:
            with torch.cuda.stream(stream):
                step()  # libraries load kernels and allocate at their first call
                with _guarding_capture():
                    graph.capture_begin(pool=self._latest and self._latest.pool(), capture_error_mode="thread_local")
                    try:
                        with _FilledScalars():
                            outputs = step()
                    finally:
                        graph.capture_end()
        finally:
            caller.wait_stream(stream)
        self._latest = graph
        return graph.replay, outputs


class StepGraph:
    """It serves caches whose length is in `span`. `inputs` are the model's, with the cache as `cache_name`."""

    def __init__(self, model: Any, inputs: dict[str, Any], cache_name: str, span: range, recorder: Recorder) -> None:
        self.span = span
        self.cache = FixedCache(inputs[cache_name], span)
        self._cache_name = cache_name
        self._inputs = {name: one.clone() for name, one in inputs.items() if isinstance(one, Tensor)}
        if MASK in self._inputs:
            self._inputs[MASK] = inputs[MASK].new_zeros(len(inputs[MASK]), span.stop)
        self._load(inputs)
        step = functools.partial(make_twin(model), **inputs | self._inputs | {cache_name: self.cache})
        self._replay, self._outputs = recorder.record(step, model.device)
        if not all(isinstance(one, Tensor) or one is self.cache for one in self._outputs.values()):
            raise NotImplementedError("the model gives more than tensors and its cache")

    def _load(self, inputs: dict[str, Any]) -> int:
        length: int = inputs[self._cache_name].get_seq_length()
        self.cache.before_step(inputs[self._cache_name], length)
        for name, fixed in self._inputs.items():
            (fixed[:, : length + 1] if name == MASK else fixed).copy_(inputs[name])
        return length

    def __call__(self, inputs: dict[str, Any]) -> Any:
        length = self._load(inputs)
        self._replay()
        cache = inputs[self._cache_name]
        self.cache.after_step(cache, length)
        outputs = {name: cache if one is self.cache else one.clone() for name, one in self._outputs.items()}
        return type(self._outputs)(**outputs)
