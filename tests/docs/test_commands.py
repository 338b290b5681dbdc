"""Each command in the docs runs, on tiny models and stand-ins for the files that it names."""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image

from safetrain.__main__ import main
from safetrain.run import options
from tests.docs.pages import blocks
from tests.releases.test_files import OLD
from tests.training import toy

_PICTURES = "data.patch=8 data.train=photos data.eval=photos"
_WORLD = (
    "model.recurrent=8 model.blocks=1 model.latents=2 model.classes=4 model.units=8 "
    "model.layers=1 replay.length=3 replay.capacity=999"
)
_AGENT = "agent.horizon=2 env.copies=2 env.prefill=8 env.eval_episodes=1 env.time_limit=14"
TINY = {
    "recipe=edsr": f"model.width=4 model.blocks=1 {_PICTURES}",
    "recipe=dreamer": f"{_WORLD} {_AGENT}",
    "recipe=dreamer_offline": _WORLD,
}
SHORT = "trainer.batch_size=2 trainer.max_steps=2"
# These need other packages, files or ranks, so only their settings are checked.
NOT_RUN = re.compile(r"torchrun|ALE/|pixels|wandb|my_module|weights=|model_part=|--show-config")


def commands(program):
    """Each command that starts ``program``, with the arguments after that."""
    text = "\n".join(code for _, code in blocks("", "sh", "bash")).replace("\\\n", " ")
    found = re.finditer(rf"^(?:\$ )?(?:{program}) (.*)", text, re.MULTILINE)
    split = {tuple(shlex.split(match[1], comments=True)): match[0] for match in found}
    assert split
    return [pytest.param(line, [*words], id=" ".join(words)) for words, line in split.items()]


@pytest.fixture(autouse=True)
def named_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    for name in ("photos", "Set5", "Set14", "DIV2K"):
        shutil.copytree(OLD / "pictures", name)
    shutil.copytree(OLD / "episodes", "DIR")
    Image.open("photos/0.png").save("photo.jpg")
    Path("train.py").touch()
    Path("my_trainer.py").write_text(
        "from tests.training.toy import Toy\nclass MyTrainer(Toy): ..."
    )
    Path("my_module.py").write_text(
        "from safetrain import Logger as MyLogger\nfrom torch.nn import Identity as Net"
    )
    for _, text in blocks("yaml"):
        if named := re.match(r"# (\S+\.yaml)", text):
            Path(named[1]).parent.mkdir(parents=True, exist_ok=True)
            Path(named[1]).write_text(text)


@pytest.mark.parametrize(("line", "words"), commands(r".*-m safetrain|scripts/run"))
def test_a_command_of_the_trainer(line, words, monkeypatch, capsys):
    draws_charts = len(words) == 1 and words[0] in TINY
    if not draws_charts:
        toy.leave_out_charts(monkeypatch)
    words = ["seed=0" if each == "seed=N" else each for each in words]
    keys = dict(each.split("=", 1) for each in words if "=" in each)
    if run := keys.get("checkpoint") or keys.get("resume"):
        assert main(f"recipe=edsr {TINY['recipe=edsr']} {SHORT} output_dir={run}".split()) == 0
    if "weights" in keys:
        torch.save({}, keys["weights"])
    if NOT_RUN.search(line):
        assert main([*words, "--show-config"]) == 0 and "precision" in capsys.readouterr().out
        return
    tiny = "" if run else f"{TINY.get('recipe=' + keys['recipe'], '')} {SHORT}"
    more = [each for each in tiny.split() if each.partition("=")[0] not in keys]
    words = [re.sub(r"(trainer.max_steps)=\d+", r"\1=3", each) for each in words]
    before = set(Path().rglob("*"))
    assert main([*words, *more]) == 0
    if "task" in keys:
        assert any(each.is_file() for each in set(Path().rglob("*")) - before)
        return
    summaries = list(Path().rglob("summary.json"))
    assert summaries
    for path in summaries:
        assert json.loads(path.read_text())["status"] == "finished"
    if draws_charts:
        report = path.with_name("report.html").read_text("utf-8")
        assert "<svg" in report and "<img" in report


@pytest.mark.parametrize(("line", "words"), commands(r".*-m safetrain\.run"))
def test_a_command_for_a_script_has_valid_options(line, words):
    """``tests/run`` runs such commands, which take a process each."""
    Path("package").mkdir()
    Path("package/train.py").touch()
    _, report = options.parse(words)
    assert (report is not None) == ("--report" in words)
