"""Each Python example runs as written. Those of integrations.md are in tests/integrations."""

import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import safetrain
from safetrain.guard.events import logger
from tests.docs import preamble
from tests.docs.pages import blocks
from tests.training import toy

pytestmark = pytest.mark.filterwarnings("ignore")
EXAMPLES = {at: code for at, code in blocks("python") if not at.startswith("integrations.md")}


@pytest.fixture
def given(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    toy.leave_out_charts(monkeypatch)
    monkeypatch.setattr("logging.basicConfig", lambda **_: None)
    level, names = logger.level, preamble.Given()
    torch.manual_seed(0)
    if "onnx" in code:
        pytest.importorskip("onnxscript")
    if "runs/my-run" in code:
        toy.fit(toy.Toy, "runs/my-run", "trainer.max_steps=1")
    if "guard_of(model)" in code and "wrap(" not in code:
        safetrain.wrap(names["model"])
    if is_distributed := re.search("DistributedDataParallel|fully_shard", code):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield names
    logger.setLevel(level)
    if is_distributed:
        dist.destroy_process_group()


def total_loss(model):
    with torch.no_grad():
        return sum((model(x) - y).square().mean() for x, y in preamble.batches())


@pytest.mark.parametrize("code", EXAMPLES.values(), ids=EXAMPLES)
def test_an_example_runs_and_a_loop_in_it_trains(code, given):
    is_loop = re.search(r"^for .*\bloader\b", code, re.MULTILINE)
    before = is_loop and total_loss(given["model"])
    exec(code, given)
    if is_loop:
        assert total_loss(given["model"]) < before / 2
    shown = re.findall(r"^def (\w+)\(self", code, re.MULTILINE)
    if methods := {name: given[name] for name in shown if name != "forward"}:
        trainer = type("Shown", (preamble.ActorCritic,), methods)
        assert toy.make(trainer, "run", "trainer.max_steps=2").fit()["steps"] == 2
        torch.save(given["x"], "input.pt")
        for task in (name.removeprefix("task_") for name in methods if name.startswith("task_")):
            options = f"task={task}", "checkpoint=run", "input=input.pt", "output_dir=out"
            trainer(safetrain.load_config(*options)).run()
            assert list(Path("out").glob("*.pt"))
