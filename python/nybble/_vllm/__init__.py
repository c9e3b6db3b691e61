"""The plug-in that vLLM loads in each of its processes. vLLM still creates, shards and loads every parameter.

hooks.py      where nybble joins vLLM
dense.py      kernels for linear layers
experts.py    methods for layers of experts
matrices.py   vLLM's parameters as matrices
blobs.py      packed matrices in the place of those parameters
shards.py     shards that cut a group
gate.py       an MLP's activation as part of its first product
norms.py      norms that keep the products overlapped
settings.py   the environment variables
log.py        what is taken, and what is left
"""

import logging

from nybble._core import version

logger = logging.getLogger("vllm.nybble")  # vLLM prints only the loggers below its own


def register() -> None:
    try:
        from nybble._vllm.hooks import install

        install()
    except Exception as error:  # whatever has changed in vLLM, it must keep working
        logger.warning("nybble %s is not used with this vLLM: %r", version, error)
