"""Starts vLLM as one of its workers would. Without a GPU, vLLM's layers run on its CPU platform."""

import logging.handlers
import os

import pytest
import torch

os.environ["NYBBLE_VLLM"] = "1"
os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"  # a fork fails once the reference model has touched CUDA
HAS_GPU = torch.cuda.device_count() > 0
if not HAS_GPU:
    os.environ["VLLM_TARGET_DEVICE"] = "cpu"
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or vLLM turns Triton off, and then refuses to start


def choose_as_on_a_gpu(patch):
    """vLLM must find a kernel of its own for NVFP4 and for experts, before nybble takes its place. None is run."""
    from vllm.model_executor.kernels import linear
    from vllm.model_executor.layers.fused_moe.oracle.base import MoEKernelOracle, RequantizationSourceExperts
    from vllm.model_executor.layers.quantization import auto_awq, auto_gptq
    from vllm.platforms import PlatformEnum

    marlin = linear.MarlinNvFp4LinearKernel
    patch.setattr(marlin, "is_supported", lambda *_: (True, None))
    patch.setitem(linear._POSSIBLE_NVFP4_KERNELS, PlatformEnum.CPU, [marlin])
    patch.setattr(auto_gptq, "verify_marlin_supported", lambda **_: None)
    patch.setattr(auto_awq.AutoAWQConfig, "get_min_capability", lambda: -1)
    placeholder = classmethod(lambda oracle: (oracle.placeholder_backend, RequantizationSourceExperts))
    patch.setattr(MoEKernelOracle, "maybe_skip_for_requantization_source", placeholder)


@pytest.fixture(scope="session")
def worker(tmp_path_factory):
    from vllm import config, distributed, logger, plugins

    logger.configure_logging_if_needed(config.LoggingConfig())  # now, and not in the midst of a test of the log
    plugins.load_general_plugins()
    with config.set_current_vllm_config(config.VllmConfig()), pytest.MonkeyPatch.context() as patch:
        if not HAS_GPU:
            choose_as_on_a_gpu(patch)
        distributed.init_distributed_environment(1, 0, f"file://{tmp_path_factory.mktemp('ranks')}/store", 0, "gloo")
        distributed.initialize_model_parallel()
        yield
    distributed.cleanup_dist_env_and_memory()


@pytest.fixture
def ranks(monkeypatch):
    """Makes this process each rank in turn, so that one device is enough. Each gives only its own part of a sum."""
    from vllm.distributed import get_tp_group

    def take_turns(count):
        monkeypatch.setattr(get_tp_group(), "world_size", count)
        monkeypatch.setattr(get_tp_group(), "all_reduce", lambda part: part)
        for rank in range(count):
            monkeypatch.setattr(get_tp_group(), "rank_in_group", rank)
            yield rank

    return take_turns


@pytest.fixture
def log(monkeypatch):
    """Gives the plug-in's lines so far."""
    from vllm import logger

    logger._print_info_once.cache_clear()
    handler, own = logging.handlers.BufferingHandler(1000), logging.getLogger("vllm.nybble")
    monkeypatch.setattr(own, "handlers", [handler])
    own.setLevel(logging.INFO)
    return lambda: [record.getMessage() for record in handler.buffer]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
