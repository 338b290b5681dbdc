"""The command line, and advice that can be pasted into it or into ``wrap``."""

import dataclasses
import logging
import shlex

import pytest
import torch
from torch import nn

import safetrain
from safetrain.precision.policy import LossScalePolicy, Policy
from safetrain.run import options
from safetrain.runtime.wording import Wording


def test_help_describes_each_field_of_the_policy(capsys):
    fields = {each.name for each in dataclasses.fields(Policy)} - {"loss_scale"}
    fields |= {f"loss_scale.{each.name}" for each in dataclasses.fields(LossScalePolicy)}
    assert fields == options.POLICY_OPTIONS.keys()
    with pytest.raises(SystemExit):
        options.parse(["--help"])
    assert "--audit-every STEPS compare with fp32" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--dtype", "fp8", __file__], "--dtype is 'fp8'; it must be one of fp16, bf16"),
        (["--loss-scale.init", "0", __file__], "--loss-scale.init is 0"),
        (["absent.py"], "no file absent.py"),
        (["--compare", "0", __file__], "at least 2"),
        (["--compare", "9", "--dtype", "fp32", __file__], "leave out --dtype fp32"),
        (["--report", __file__, __file__], "ends in .html or .json"),
        (["--report", "absent/run.json", __file__], "absent is not a folder"),
    ],
)
def test_a_mistake_is_named_before_the_script_runs(arguments, message, capsys):
    with pytest.raises(SystemExit):
        options.parse(arguments)
    assert message in capsys.readouterr().err


def test_advice_can_be_pasted_into_the_command_line():
    names = ["senses.0", "blocks.*.mlp", "_root_:own", "a b"]
    advice = shlex.split(Wording(style="option").fp32_modules(names))
    job, _ = options.parse(["--fp32_modules", "head", *advice, __file__])
    assert job.fields == {"fp32_modules": ["head", *names]}


def test_advice_can_be_pasted_into_wrap(caplog):
    def run(**fields):
        torch.manual_seed(0)
        model = safetrain.wrap(nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8)), **fields)
        model(1e6 * torch.randn(8, 4)).sum().backward()
        return safetrain.guard_of(model).promoted

    with caplog.at_level(logging.WARNING, "safetrain"):
        assert run() == ["0"]
    line = caplog.messages[0]
    assert line.startswith("Sequential: step 1: ")
    assert eval(f"run({line.partition('To start that way: ')[2]})") == []


def test_mixed_precision_names_its_model_and_speaks_in_keywords(caplog):
    model = nn.Linear(4, 1)
    safetrain.MixedPrecision(model, torch.optim.Adam(model.parameters()), adam_eps=1e-4)
    assert caplog.messages == ["Linear: Adam's eps raised from 1e-08 to 0.0001 (adam_eps)"]
    with pytest.raises(safetrain.errors.ConfigError, match=r"^audit_every is -1"):
        safetrain.MixedPrecision(model, audit_every=-1)
