"""`generate` asks a model whether to compile its step, and then for the compiled call. Ours gives `_Steps`."""

from __future__ import annotations

import contextvars
import dataclasses
import functools
import logging
import threading
import weakref
from typing import Any

import torch
from torch import Tensor

from nybble._transformers.generation.cache import is_ordinary, span_of
from nybble._transformers.generation.graph import MASK, Recorder, StepGraph
from nybble._transformers.generation.watching import contents, fingerprint, frozen, has_own_code, suits_graphs

_CACHE_NAMES = ("cache", "past_key_values")
_LEAST_NEW_TOKENS = 5  # a capture takes as long as three plain steps

_warn_once = functools.cache(logging.getLogger("nybble").warning)


@dataclasses.dataclass
class _Kept:
    """What a model keeps from call to call. Nothing here refers to the model, so `del model` frees it."""

    recorder: Recorder
    key: Any = None  # all that the graph depends on, but for the length
    graph: StepGraph | None = None
    has_failed: bool = False


_kept: weakref.WeakKeyDictionary[Any, _Kept] = weakref.WeakKeyDictionary()
_current: contextvars.ContextVar[_Steps] = contextvars.ContextVar("steps")

# Another thread that samples during a capture would fail. So a call captures only while it is alone.
_lock = threading.RLock()
_generating: list[int] = []


def _cache_name(inputs: dict[str, Any]) -> str | None:
    return next((name for name in _CACHE_NAMES if is_ordinary(inputs.get(name))), None)


def _form(inputs: dict[str, Any], cache_name: str, device: torch.device) -> Any:
    """None unless this is a step of one token, with nothing that a graph would miss."""
    cache, tokens, mask = inputs[cache_name], inputs.get("input_ids"), inputs.get(MASK)
    length = cache.get_seq_length()
    if tokens is None or tokens.shape[1:] != (1,) or length == 0:
        return None
    if mask is not None and getattr(mask, "shape", None) != (len(tokens), length + 1):
        return None
    form: list[Any] = [len(cache.layers), cache.is_sliding]
    for name, one in inputs.items():
        if isinstance(one, Tensor) and one.device == device:
            form.append((name, one.dtype, None if name == MASK else one.shape))
        elif one is None or isinstance(one, (bool, int, float, str)):
            form.append((name, frozen(one)))
        elif one is not cache:
            return None
    return form


class _Steps:
    """The steps of one call of `generate`."""

    def __init__(self, model: Any, may_change: bool) -> None:
        self.model = model
        self.is_wanted = False
        self._may_change = may_change  # between two steps
        self._kept = _kept.pop(model, _Kept(Recorder()))  # no other call can use it meanwhile
        self._device = model.device
        self._form: Any = None
        self._cache: Any = None

    def __call__(self, **inputs: Any) -> Any:
        own = dict(inputs)
        if (types := own.get("mm_token_type_ids")) is not None:  # transformers 5.17 gives those of all tokens so far
            own["mm_token_type_ids"] = types[..., -1:]
        graph = self._graph_for(own)
        return self.model(**inputs) if graph is None else graph(own)

    def _graph_for(self, inputs: dict[str, Any]) -> StepGraph | None:
        if (name := _cache_name(inputs)) is None or (form := _form(inputs, name, self._device)) is None:
            return None
        kept, cache = self._kept, inputs[name]
        is_first = self._form is None
        if is_first:
            self._form, self._cache = form, cache
            self._look_at_model()
        if form != self._form or cache is not self._cache or kept.has_failed:
            return None
        if self._may_change and not is_first and fingerprint(self.model) != kept.key[0]:
            self._form = ()  # it may do so at every step, and a capture for each would be slower than none
            return None
        if kept.graph is None or cache.get_seq_length() not in kept.graph.span:
            kept.graph = None
            with _lock:
                if len(set(_generating)) == 1:
                    self._capture(inputs, name, is_first)
        return kept.graph

    def _look_at_model(self) -> None:
        kept, self._alive = self._kept, contents(self.model)
        key = fingerprint(self.model), kept.recorder.circumstances(self._device), self._form
        if kept.key != key:
            kept.key, kept.graph, kept.has_failed = key, None, False

    def _capture(self, inputs: dict[str, Any], cache_name: str, is_first: bool) -> None:
        kept, cache = self._kept, inputs[cache_name]
        if not is_first:  # another thread may have changed it
            self._look_at_model()
            if not suits_graphs(self.model, cache):
                self._form = ()
                return
        try:
            kept.graph = StepGraph(self.model, inputs, cache_name, span_of(cache.get_seq_length()), kept.recorder)
        except Exception as error:  # the plain step raises it again if it is the model's own
            kept.has_failed = not isinstance(error, torch.OutOfMemoryError)
            self._form = ()
            _warn_once(f"{type(self.model).__name__} decodes without a CUDA graph: {error}")

    def end(self) -> None:
        kept = self._kept
        if kept.graph is not None and self._cache is not None:
            if kept.recorder.may_keep(kept.graph.cache.nbytes, self._device):
                kept.graph.cache.release(self._cache)
            else:
                kept.graph = None
        _kept[self.model] = kept


def generate(theirs: Any, model: Any, *arguments: Any, **options: Any) -> Any:
    steps = _Steps(model, may_change=has_own_code((*arguments, *options.values())))
    token = _current.set(steps)
    with _lock:
        _generating.append(threading.get_ident())
    try:
        return theirs(model, *arguments, **options)
    finally:
        _generating.remove(threading.get_ident())
        _current.reset(token)
        steps.end()


def _valid_auto_compile_criteria(theirs: Any, model: Any, inputs: dict[str, Any], settings: Any) -> Any:
    steps, name = _current.get(None), _cache_name(inputs)
    if steps is None or steps.model is not model or name is None or not Recorder.serves(model.device):
        return theirs(model, inputs, settings)
    is_short = settings.is_assistant or (settings.max_new_tokens or _LEAST_NEW_TOKENS) < _LEAST_NEW_TOKENS
    asks_for_more = settings.output_attentions or settings.output_hidden_states
    steps.is_wanted = not (settings.disable_compile or is_short or asks_for_more) and suits_graphs(model, inputs[name])
    return steps.is_wanted


def get_compiled_call(theirs: Any, model: Any, *arguments: Any, **options: Any) -> Any:
    steps = _current.get(None)
    if steps is not None and steps.model is model and steps.is_wanted:
        return steps
    return theirs(model, *arguments, **options)


def _apply(theirs: Any, model: Any, *arguments: Any, **options: Any) -> Any:
    """A model that leaves the GPU takes its graph along."""
    _kept.pop(model, None)
    return theirs(model, *arguments, **options)
