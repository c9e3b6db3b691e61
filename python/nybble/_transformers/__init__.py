"""nybble as a quantizer of transformers. docs/architecture.md follows one load and one save through these files."""

from nybble._transformers.config import NybbleConfig
from nybble._transformers.pretrained import from_pretrained
from nybble._transformers.quantizer import register

__all__ = ["NybbleConfig", "from_pretrained", "register"]
