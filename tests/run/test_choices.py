"""Which models and calls get 16 bits when no dtype is given, and what the closing lines say."""

import json
import math
import re
from pathlib import Path

import pytest

from safetrain.run import closing
from tests.launching import python

RUN, SCRIPTS = ("-m", "safetrain.run"), Path(__file__).parent / "scripts"


@pytest.fixture(scope="module")
def choices():
    return python(*RUN, SCRIPTS / "choices.py")


def test_only_calls_that_gain_are_in_16_bits(choices):
    assert json.loads(choices.stdout) == {
        "small": [32, 32, 32],
        "large": [32, 16, 16],
        "grows": [32, 32, 32, 16],
        "own_call": [32, 16],
        "switched_off": [32, 32],
        "eval": [32, 16],
        "large_probes": [32, 32, 32],
        "small_probe": [32, 16],
        "frozen": [32, 16],
        "traced": [32, 32, 32],
        "exported": [32, 32, 32, 32],
        "unwrapped": [32, 32],
        "unwrapped_first": [32, 32],
        "held_anew": [32, 32, 16],
        "probed_by_parts": [32, 16],
        "checkpoint_False": [16],
        "checkpoint_True": [16],
        "checkpoint_inside": [32, 16],
        "checkpoint_switched_off": [32, 32, 32],
        "partly_widened": True,
        "assigned_masters": True,
        "freed": True,
    }


def test_the_closing_lines_give_each_models_evidence(choices):
    lines = dict(re.findall(r"^safetrain: (.*?): (.*)", choices.stderr, re.MULTILINE))
    small = lines["small (Net), agent.critic (Net)"]
    assert "too small to gain from 16 bits (2.1e6 multiply-adds" in small
    assert lines["model (Net)"].startswith("trained in fp32: too small")
    large = lines["large (Net)"]
    assert large.startswith("fp16, 100.0% of its arithmetic in 16 bits; promoted to fp32: nothing")
    assert "2 calls in fp32 under autocast(enabled=False)" in large
    error = re.search(r"audit at step 3: gradient ([\d.]+)% from fp32's", large)
    assert 0.005 < float(error[1]) < 0.2  # About fp16's rounding.
    assert "Linear" not in choices.stderr  # Neither a probed part nor a recomputed one.
    assert "not counted" not in choices.stderr and "Sequential" not in choices.stderr


@pytest.mark.slow
def test_mistakes_of_torch_amp_scripts_end_as_in_fp32():
    launches = ((), "fp32"), ((), "amp"), (RUN, "amp")
    runs = [python(*launch, SCRIPTS / "amp.py", mode) for launch, mode in launches]
    expected, broken, found = (json.loads(each.stdout) for each in runs)
    (line,) = re.findall(r"this clips scaled gradients.*\n(.*)", runs[-1].stderr)
    assert line.endswith("# At fault.")
    assert found == pytest.approx(expected, rel=0.1)
    for name in ("by_norm", "by_hand", "rotary_buffer", "rotary_parameter"):
        assert broken[name] > 100 * expected[name]


@pytest.mark.slow
def test_spawned_workers_are_wrapped_and_report(tmp_path):
    arguments = SCRIPTS / "train.py", "--spawn", "--overflow", "--ends"
    run = python(*RUN, "--dtype", "fp16", "--report", "run.json", *arguments, cwd=tmp_path)
    assert len(re.findall(r"Process-\d\): Sequential: fp16.*fp32: senses.0;", run.stderr)) == 2
    (found,) = json.loads((tmp_path / "run.json").read_text())["runs"]
    assert (found["rank"], found["updates"]) == (0, 8)
    assert found["models"][-1]["promoted"] == ["senses.0"]
    assert found["models"][-1]["guarded_calls"] == 16


@pytest.mark.slow
def test_the_rank_that_lightning_starts_is_wrapped_too(tmp_path):
    run = python(*RUN, "--dtype", "fp16", SCRIPTS / "lightning_ddp.py", cwd=tmp_path)
    assert sorted(re.findall(r"\(rank (\d)\): .*: fp16.*fp32: net.0;", run.stderr)) == ["0", "1"]


@pytest.mark.slow
def test_a_model_inside_a_compiled_function_is_found_or_named():
    launches = (), (*RUN, "--dtype", "fp16")
    plain, run = (python(*each, SCRIPTS / "compiled_step.py") for each in launches)
    expected, _, under_amp = json.loads(plain.stdout)
    assert math.isnan(under_amp)
    assert json.loads(run.stdout) == pytest.approx([expected] * 3, rel=0.01)
    assert "safetrain: Sequential, Sequential #2: fp16" in run.stderr
    assert "Sequential was not guarded, since it is called inside a function" in run.stderr


def test_the_line_that_spoils_a_rotary_table_is_named():
    run, source = python(*RUN, SCRIPTS / "rotary.py"), (SCRIPTS / "rotary.py").read_text()
    found = re.findall(r"^safetrain: .*rotary.py:(\d+), in (\w+)", run.stderr, re.MULTILINE)
    spoilt = [name for name, error in json.loads(run.stdout).items() if error > 0.05]
    assert [name for _, name in found] == spoilt == ["SpoiltFrequencies", "SpoiltCache"]
    assert all(".sin()" in source.splitlines()[int(line) - 1] for line, _ in found)
    assert "inv_freq is kept in bf16" in run.stderr


PROBE = """
import copy, torch
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU(), torch.nn.Linear(8, 8))
probed, garbage = copy.deepcopy(model).eval(), torch.tensor([[1e-42, 3e30] * 4])
with torch.no_grad():
    probed(garbage)
    model.eval()(garbage)
model.train()(torch.randn(4, 8)).sum().backward()
large = copy.deepcopy(probed)
large(torch.full([4, 8], 1e6))
"""


def test_a_probe_on_uninitialised_memory_promotes_nothing(tmp_path):
    (tmp_path / "probe.py").write_text(PROBE)
    said = python(*RUN, "--dtype", "fp16", tmp_path / "probe.py").stderr
    lines = dict(re.findall(r"^safetrain: (\w+) \(Sequential\): (.*)", said, re.MULTILINE))
    assert lines["probed"] == "stayed in fp32: 1 call on uninitialised memory"
    assert "promoted to fp32: nothing; replayed 0" in lines["model"]
    assert "nothing" not in lines["large"] and "uninitialised" not in lines["large"]


def test_a_probed_copy_adds_nothing_to_the_advice():
    facts = {"dtype": "fp16", "trained_in_fp32": False, "fp32_calls": {}, "half_fraction": 0.5}
    facts |= {"replayed": 1, "dropped": 0, "audit": None}
    probe = {**facts, "name": "copy", "guarded_calls": 1, "trained": False, "promoted": ["a", "b"]}
    model = {**facts, "name": "model", "guarded_calls": 9, "trained": True, "promoted": ["b"]}
    assert closing.lines([probe, model])[-1].endswith("--fp32-modules b")
    assert closing.lines([probe])[-1].endswith("--fp32-modules a,b")
