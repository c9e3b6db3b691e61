#!/usr/bin/env bash
# Installs the package from a wheel that was built from the source archive, and from a git URL, and uses each from
# another folder with nothing but NumPy. Each builds the library anew; CMAKE_ARGS reaches both.
set -euo pipefail
source=$(realpath "$(dirname "$0")/../..")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH

python3 -m venv tools
tools/bin/pip install --quiet build
tools/bin/python -m build --outdir dist "$source" >build.log || { cat build.log && exit 1; }
ls -l dist

for package in dist/*.whl "git+file://$source"; do
  python3 -m venv --clear user
  user/bin/pip install --quiet "$package"
  user/bin/nybble bench --device cpu --shape 64x256 --batch 1 >/dev/null
  user/bin/python - <<'END'
import importlib.resources
import numpy as np
import nybble

assert all((importlib.resources.files("nybble") / name).is_file() for name in ("py.typed", "_core.pyi"))
weights = np.arange(64, dtype=np.float32).reshape(2, 32)
y = nybble.matmul(np.ones(32, np.float32), nybble.pack(nybble.quantize(weights), "cpu"))
assert np.allclose(y, weights.sum(1), rtol=0.05), y
END
  echo "$package works"
done
