"""Starts vLLM as one of its workers would. Without a GPU, vLLM's layers run on its CPU platform."""

import logging
import os

import pytest
import torch

os.environ["NYBBLE_VLLM"] = "1"
os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"  # a fork fails once the reference model has touched CUDA
if torch.cuda.device_count() == 0:
    os.environ["VLLM_TARGET_DEVICE"] = "cpu"
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or vLLM turns Triton off, and then refuses to start


@pytest.fixture(scope="session")
def worker(tmp_path_factory):
    from vllm import config, distributed, plugins

    plugins.load_general_plugins()
    with config.set_current_vllm_config(config.VllmConfig()):
        distributed.init_distributed_environment(1, 0, f"file://{tmp_path_factory.mktemp('ranks')}/store", 0, "gloo")
        distributed.initialize_model_parallel()
        yield
    distributed.cleanup_dist_env_and_memory()


@pytest.fixture
def log(caplog, monkeypatch):
    """Gives the plug-in's lines so far."""
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    caplog.set_level(logging.INFO, "vllm.nybble")
    return lambda: [record.getMessage() for record in caplog.records if record.name == "vllm.nybble"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
