import dataclasses

import pytest
from vllm import envs
from vllm.model_executor.kernels import linear
from vllm.platforms import current_platform

from nybble._vllm import register

pytestmark = pytest.mark.usefixtures("worker")


@pytest.fixture
def kernels(monkeypatch):
    """vLLM's own, as in a process that has yet to load the plug-in."""
    for platform, listed in linear._POSSIBLE_KERNELS.items():
        stock = [kernel for kernel in listed if not kernel.__module__.startswith("nybble")]
        monkeypatch.setitem(linear._POSSIBLE_KERNELS, platform, stock)
    monkeypatch.setitem(envs.environment_variables, "NYBBLE_VLLM", envs.environment_variables["NYBBLE_VLLM"])
    yield lambda: [kernel.__name__ for kernel in linear._POSSIBLE_KERNELS[current_platform._enum]]
    monkeypatch.undo()
    register()


def test_comes_last_unless_it_is_asked_for(kernels, monkeypatch):
    stock = kernels()
    register()
    assert kernels() == ["NybbleLinearKernel", *stock]
    monkeypatch.delenv("NYBBLE_VLLM")
    register()
    assert kernels() == [*stock, "NybbleLinearKernel"]


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(("name", "value"), [("NYBBLE_VLLM", "0"), ("NYBBLE_VLLM_FP8", "1")])
def test_the_settings_key_the_cache_of_compiled_models(name, value, monkeypatch):
    first = envs.compile_factors()
    monkeypatch.setenv(name, value)
    register()
    assert envs.compile_factors() != first


NEW_FIELD = dataclasses.make_dataclass("Config", [("rotation", int, 0)], bases=(linear.MPLinearLayerConfig,))
CHANGES = {
    "rotation": lambda patch: patch.setattr(linear, "MPLinearLayerConfig", NEW_FIELD),
    "apply_weights": lambda patch: patch.setattr(linear.MPLinearKernel, "apply_weights", lambda self, layer, x, y: y),
    "_POSSIBLE_KERNELS": lambda patch: patch.delattr(linear, "_POSSIBLE_KERNELS"),
    "it must be 0 or 1": lambda patch: patch.setenv("NYBBLE_VLLM", "yes"),
}


@pytest.mark.parametrize("cause", CHANGES)
def test_stays_out_with_one_line(cause, kernels, monkeypatch, log):
    stock = kernels()
    with monkeypatch.context() as patch:
        CHANGES[cause](patch)
        register()
    assert kernels() == stock
    [line] = log()
    assert "is not used with this vLLM" in line
    assert cause in line
    assert "\n" not in line
