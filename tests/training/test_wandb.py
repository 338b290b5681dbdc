"""The Weights & Biases logger, in its offline mode."""

import json
import struct
import sys

import numpy as np
import pytest

from safetrain.errors import ConfigError
from tests.training import toy
from tests.training.toy import Toy, fit, resume, rows

_BLOCK, _HEADER = 32768, 7


@pytest.fixture
def wandb(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    module = pytest.importorskip("wandb")
    yield module
    module.teardown()


def records(path):
    """The messages of a ``.wandb`` file, which is a LevelDB log after a header of its own."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, message = path.read_bytes(), _HEADER, b""
    while at + _HEADER <= len(content):
        if (left := _BLOCK - at % _BLOCK) < _HEADER:
            at += left
            continue
        _, size, part = struct.unpack_from("<IHB", content, at)
        at += _HEADER + size
        message += content[at - size : at]
        if part in (1, 4):  # Whole, or the last of several.
            yield Record.FromString(message)
            message = b""


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


class Paints(Toy):
    def evaluate(self):
        self.save_picture("still", np.zeros((2, 3), np.uint8))
        self.save_picture("film", [np.full((2, 3), shade, np.uint8) for shade in (0, 255)])
        return super().evaluate()


def test_a_run_and_its_resume_log_every_row_to_one_wandb_run(wandb, tmp_path):
    run, settings = tmp_path / "run", ("trainer.max_epochs=9", "trainer.eval_every=2")
    fit(Paints, run, *settings, "trainer.max_steps=2", "trainer.loggers=[wandb]", "width=5")
    resume(Paints, run, "trainer.max_steps=4")
    files = sorted(run.glob("wandb/offline-run-*/*.wandb"))
    assert {file.name for file in files} == {f"run-{(run / 'wandb-id.txt').read_text()[:-1]}.wandb"}
    every = [record for file in files for record in records(file)]
    history = [values(record.history.item) for record in every if record.HasField("history")]
    for kind in ("train", "eval"):
        logged = [(row["step"], row[f"{kind}/loss"]) for row in history if f"{kind}/loss" in row]
        assert logged == [(row["step"], row["loss"]) for row in rows(run, kind)]
    assert 5 in [values(record.config.update).get("width") for record in every]
    assert {path.suffix for path in run.glob("wandb/*/files/media/**/*.*")} == {".png", ".gif"}

    fit(Paints, tmp_path / "plain", *settings, "trainer.max_steps=4", "width=5")
    toy.assert_same_run(run, tmp_path / "plain")


def test_a_wandb_that_does_not_start_leaves_the_folder_free(wandb, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_PROJECT", "not/a/name")
    with pytest.raises(ConfigError, match="Weights & Biases did not start"):
        fit(Toy, tmp_path / "run", "trainer.loggers=[wandb]")
    assert fit(Toy, tmp_path / "run", "trainer.max_steps=1").step == 1


def test_without_the_package_the_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(ConfigError, match=r"safetrain\[wandb\]"):
        fit(Toy, tmp_path, "trainer.loggers=[wandb]")
