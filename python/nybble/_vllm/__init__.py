"""The plug-in that vLLM loads in each of its processes."""

import logging
import os

from nybble._core import version

logger = logging.getLogger("vllm.nybble")  # vLLM prints only the loggers below its own


def register() -> None:
    try:
        _register()
    except Exception as error:  # whatever has changed in vLLM, it must keep working
        logger.warning("nybble %s is not used with this vLLM: %r", version, error)


def _register() -> None:
    from vllm import envs
    from vllm.model_executor.kernels.linear import _POSSIBLE_KERNELS
    from vllm.platforms import PlatformEnum

    from nybble._vllm.kernel import NybbleLinearKernel, packings, require_known_interface

    require_known_interface()
    setting = os.environ.get("NYBBLE_VLLM") or "0"
    if setting not in ("0", "1"):
        raise ValueError(f"NYBBLE_VLLM is {setting!r}; it must be 0 or 1")

    # vLLM keys its compiled models by these, once it has loaded the weights. Such a model names its kernels and
    # holds their descriptors.
    envs.environment_variables["NYBBLE_VLLM"] = lambda: f"{setting} {version} {packings.hexdigest()}"

    # The first kernel that accepts a layer gets it, and register_linear_kernel can only append.
    for kernels in [_POSSIBLE_KERNELS[PlatformEnum.CUDA], _POSSIBLE_KERNELS[PlatformEnum.CPU]]:
        others = [kernel for kernel in kernels if kernel is not NybbleLinearKernel]
        kernels[:] = [NybbleLinearKernel, *others] if setting == "1" else [*others, NybbleLinearKernel]
