"""The `nybble` command, which is the C++ program beside this file."""

import os
import sys
from pathlib import Path


def main() -> None:
    os.execv(Path(__file__).with_name("nybble"), ["nybble", *sys.argv[1:]])


if __name__ == "__main__":
    main()
