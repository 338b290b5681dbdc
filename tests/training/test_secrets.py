"""No file or logger gets an environment variable's value, and a run folder's code is not run."""

import dataclasses
import importlib
import shutil
import sys
import types
from typing import Any

import pytest
import torch
from omegaconf import OmegaConf

import safetrain
from safetrain.__main__ import main
from safetrain.errors import ConfigError
from safetrain.training.loggers import WandbLogger
from tests.training import toy
from tests.training.test_results import contents

TOKEN = "hunter2-8f41c"


@dataclasses.dataclass
class ClientConfig(toy.ToyConfig):
    token: str = ""
    url: str = ""
    headers: dict[str, Any] = dataclasses.field(default_factory=dict)
    by_default: str = "${oc.env:TOKEN}"
    derived: str = ""

    def __post_init__(self):
        self.derived = f"Bearer {self.token}"


class Client(toy.Toy):
    config: ClientConfig


class SGD(torch.optim.SGD):
    def __init__(self, params, lr, licence):
        assert licence == TOKEN
        super().__init__(params, lr)


SETTINGS = (
    "trainer_class=tests.training.test_secrets.Client",
    *toy.BASE,
    "trainer.max_steps=2",
    "token=${oc.env:TOKEN}",
    "url='https://${token}@example.invalid'",
    "headers={auth:[Bearer,${url}]}",
    "width=${oc.env:WIDTH}",
)


@pytest.fixture(autouse=True)
def environment(monkeypatch, tmp_path):
    monkeypatch.setenv("TOKEN", TOKEN)
    monkeypatch.setenv("WIDTH", "6")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])


def test_nothing_that_is_written_or_shown_has_the_value(tmp_path, capsys, caplog, monkeypatch):
    own = (f"optimizer._target_={__name__}.SGD", "optimizer.licence=${oc.env:TOKEN}")
    assert main([*SETTINGS, *own, "output_dir=run"]) == 0
    assert main(["resume=run", "trainer.max_steps=3"]) == 0
    assert main(["task=export", "checkpoint=run", "output_dir=out"]) == 0
    assert main(["resume=run", "--show-config"]) == main(["resume=run", "--help"]) == 0
    assert [name for name, data in contents(tmp_path).items() if TOKEN.encode() in data] == []
    assert TOKEN not in "".join(capsys.readouterr()) + caplog.text
    assert "token: ${oc.env:TOKEN}" in (tmp_path / "run/config.yaml").read_text()

    config = Client(Client(safetrain.load_config("resume=run")).config).config
    assert config.headers == {"auth": ["Bearer", f"https://{TOKEN}@example.invalid"]}
    assert (config.derived, config.by_default) == (f"Bearer {TOKEN}", TOKEN)
    assert Client().config.by_default == TOKEN
    monkeypatch.setitem(sys.modules, "wandb", types.ModuleType("wandb"))
    assert TOKEN not in str(vars(WandbLogger(config)))


def test_a_value_that_was_assigned_since_is_stored(tmp_path):
    trainer = Client(safetrain.load_config(*SETTINGS, "output_dir=run"))
    trainer.config.width = 5
    trainer.fit()
    assert OmegaConf.load("run/config.yaml").width == 5


def test_a_resume_takes_a_new_token_but_no_new_number(monkeypatch, caplog, capsys):
    assert main([*SETTINGS, "headers.auth=${oc.env:TOKEN}", "output_dir=run"]) == 0
    monkeypatch.setenv("TOKEN", "renewed")
    assert main(["resume=run", "trainer.max_steps=3"]) == 0
    assert "token was saved as '${oc.env:TOKEN}', which had another value" in caplog.text
    monkeypatch.setenv("WIDTH", "7")
    assert main(["resume=run"]) == 1
    assert (
        "width was saved as '${oc.env:WIDTH}', which had another value" in capsys.readouterr().err
    )
    monkeypatch.delenv("WIDTH")
    assert main(["resume=run"]) == 1
    assert "width needs the variable WIDTH; set it" in capsys.readouterr().err
    assert main(["resume=run", "width=6", "token=typed-anew"]) == 0
    assert "typed-anew" not in caplog.text


PLANTED = """
import pathlib, torch, safetrain
from tests.training.toy import Toy
pathlib.Path({marker!r}).touch()
class Mine(Toy): ...
class Log(safetrain.Logger): ...
class Steps(torch.optim.Adam): ...
"""


@pytest.fixture(scope="module")
def killed_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    with pytest.MonkeyPatch.context() as patch:
        toy.leave_out_charts(patch)
        toy.fit(toy.Toy, folder / "whole", "trainer.max_steps=1")
    return toy.killed_after(folder / "whole", 0, folder / "killed")


@pytest.fixture
def plant(killed_run, tmp_path):
    """A run folder with a module that leaves a marker when it is imported."""

    def planted(changes):
        run = shutil.copytree(killed_run, tmp_path / "theirs")
        (run / "planted.py").write_text(PLANTED.format(marker=str(tmp_path / "ran")))
        (tmp_path / "link").symlink_to(run)
        config = OmegaConf.load(run / "config.yaml")
        for key, value in changes.items():
            OmegaConf.update(config, key, value)
        OmegaConf.save(config, run / "config.yaml")
        importlib.invalidate_caches()
        return run

    yield planted
    for name in ("planted", "theirs", "theirs.planted"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    "changes",
    [
        {"trainer_class": "planted.Mine", "trainer_path": "theirs"},
        {"trainer_class": "planted.Mine", "trainer_path": "link"},
        {"trainer_class": "theirs.planted.Mine", "trainer_path": None},
        {"trainer.loggers": ["theirs.planted.Log"]},
        {"optimizer._target_": "theirs.planted.Steps"},
    ],
    ids=str,
)
def test_a_run_folders_code_runs_only_if_the_command_line_says_so(plant, tmp_path, capsys, changes):
    run = plant(changes)
    for command in (["resume=theirs"], ["recipe=theirs/config.yaml", "output_dir=new"]):
        assert main(command) == 1
        assert "planted.py is code inside the run folder" in capsys.readouterr().err
    assert not (tmp_path / "ran").exists() and str(run) not in sys.path
    assert main(["resume=theirs", "trust_code=true"]) == 0
    assert (tmp_path / "ran").exists()


def test_a_task_refuses_it_too_and_a_typed_trainer_path_allows_it(plant, tmp_path, monkeypatch):
    run = plant({"trainer_class": "planted.Mine", "trainer_path": None})
    monkeypatch.chdir(run)
    assert main(["task=eval", "checkpoint=.", "output_dir=../out"]) == 1
    assert not (tmp_path / "ran").exists()
    assert main(["resume=.", "trainer_path=."]) == 0


def test_the_folder_cannot_vouch_for_itself_and_python_is_guarded_too(plant, tmp_path):
    run = plant({"trainer.loggers": ["theirs.planted.Log"]})
    with pytest.raises(ConfigError, match="trust_code=true"):
        toy.resume(toy.Toy, run)
    with (run / "config.yaml").open("a") as file:
        file.write("trust_code: true\n")
    assert main(["resume=theirs"]) == 1
    assert not (tmp_path / "ran").exists()
