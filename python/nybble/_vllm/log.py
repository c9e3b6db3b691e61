"""One line for each kind of layer."""

import re

from vllm.logger import init_logger

_logger = init_logger("vllm.nybble")


def takes(name: str, what: str) -> None:
    _logger.info_once("nybble takes %s, of %s", re.sub(r"\.\d+\.", ".*.", name), what)


def leaves(what: str, reason: str) -> None:
    _logger.info_once("nybble leaves %s to other kernels: %s", what, reason)
