import json
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from safetensors.numpy import save_file

import nybble


def write_awq(folder: Path, more_tensors: dict[str, Any] | None = None, **settings: Any) -> Path:
    """Two layers whose weights are all 1."""
    parts = {
        "qweight": np.full((32, 1), 0x33333333, np.int32),
        "qzeros": np.full((1, 1), 0x11111111, np.int32),
        "scales": np.full((1, 8), 0.5, np.float16),
    }
    tensors = {f"{name}.{part}": values for name in ("up", "down") for part, values in parts.items()}
    save_file(tensors | (more_tensors or {}), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": settings}))
    return folder


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("settings", "writer"), [({}, None), ({"quant_method": "awq"}, "AWQ")])
def test_names_its_writer(tmp_path: Path, settings: dict[str, Any], writer: str | None) -> None:
    checkpoint = nybble.Checkpoint(write_awq(tmp_path, **settings))
    assert (checkpoint.writer, checkpoint.problem, checkpoint.warnings) == (writer, None, ())


def test_an_unknown_key_gives_one_warning_at_the_callers_line(tmp_path: Path) -> None:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        checkpoint = nybble.Checkpoint(write_awq(tmp_path, quant_method="awq", spin=3))
        for name in ("up", "down"):
            assert (checkpoint.layer(name).dequantize() == 1).all()
    (warning,) = caught
    assert "'spin'" in str(warning.message)
    assert warning.filename == __file__
    assert checkpoint.warnings == (str(warning.message),)


def test_an_unknown_writer_is_listed_and_refused(tmp_path: Path) -> None:
    checkpoint = nybble.Checkpoint(write_awq(tmp_path, quant_method="newq"))
    assert checkpoint.writer == "newq"
    assert "'newq'" in str(checkpoint.problem)
    assert [entry.kind for entry in checkpoint.entries()] == ["unsupported"] * 2
    with pytest.raises(NotImplementedError, match="'newq'"):
        checkpoint.layer("up")


def test_a_tensor_that_must_be_applied_is_named_and_can_be_read(tmp_path: Path) -> None:
    with pytest.warns(UserWarning, match=r"'act\.scales'"):
        checkpoint = nybble.Checkpoint(write_awq(tmp_path, {"act.scales": np.array([2, 3], np.float16)}))
    assert checkpoint.find("act.scales").kind == "unsupported"
    assert checkpoint.read_tensor("act.scales").tolist() == [2, 3]


def test_a_path_may_start_at_home(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("HOME", str(write_awq(tmp_path)))
    for path in ("~", Path("~/model.safetensors")):
        assert [entry.name for entry in nybble.Checkpoint(path).entries()] == ["down", "up"]
