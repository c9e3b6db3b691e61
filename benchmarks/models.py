"""The widths of real models, from the table that the C++ benchmarks use."""

import json
import re
from pathlib import Path
from typing import NamedTuple


class Model(NamedTuple):
    hidden: int
    queries: int
    keys: int
    intermediate: int
    experts: int = 0
    choices: int = 0
    is_gpt_oss: bool = False

    def layer_shapes(self, shards: int = 1) -> list[tuple[int, int]]:
        """(N, K) of one rank's q/k/v, attention's output, gate/up and down."""
        queries, keys, intermediate = (width // shards for width in (self.queries, self.keys, self.intermediate))
        hidden = self.hidden
        return [(queries + 2 * keys, hidden), (hidden, queries), (2 * intermediate, hidden), (hidden, intermediate)]


_ROWS = re.findall(r'{"(.+?)", (.+)}', (Path(__file__).parents[1] / "harness/models.inc").read_text())
MODELS = {name: Model(*json.loads(f"[{fields}]")) for name, fields in _ROWS}
