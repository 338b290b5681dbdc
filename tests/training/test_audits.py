"""Audits, demotions and uncured errors, from the guard to the record and the report."""

import pytest
import torch
from torch import nn

from tests.report.test_report import Page
from tests.training import toy
from tests.training.toy import Toy, assert_same_run, fit, resume, rows


@pytest.fixture
def no_charts():
    """These tests do read them."""


def steps(folder, kind):
    return [row["step"] for row in rows(folder, "event") if row["event"]["kind"] == kind]


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("trainer.accumulate=1", [1, 2, 4, 5, 10]),
        ("trainer.accumulate=4", [1, 2, 3, 4, 5, 7, 8, 9, 10]),
        ("precision.audit_every=0", []),
        ("precision=fp32", []),
    ],
)
def test_each_audited_step_has_one_row(tmp_path, setting, expected):
    settings = "trainer.max_steps=10", "precision.audit_every=5", "precision.loss_scale.init=1024"
    fit(Toy, tmp_path, *settings, setting)
    assert [row["step"] for row in rows(tmp_path, "audited")] == expected


class Outlier(Toy):
    """One batch overflows."""

    def build_model(self):
        return super().build_model().insert(1, nn.LayerNorm(self.config.width))

    def training_step(self, batch):
        factor = 1e6 if self.step == 2 else 1
        return super().training_step((batch[0] * factor, batch[1]))


def test_a_demotion_is_shown_and_survives_a_resume(tmp_path):
    run = tmp_path / "run"
    settings = "trainer.max_steps=272", "trainer.checkpoint_every=265", "precision.audit_every=90"
    fit(Outlier, run, *settings, "trainer.ema=0.9")
    assert (steps(run, "promoted"), steps(run, "demoted")) == ([3], [270])
    page = Page(run)
    audits, (promoted,), (demoted,) = (page.points(f"events-{row}")[0] for row in range(3))
    assert {promoted[0], demoted[0]} < {x for x, _ in audits}
    resume(Outlier, toy.killed_after(run, 265, tmp_path / "copy"))
    assert_same_run(tmp_path / "copy", run)


class Offset(Toy):
    def build_model(self):
        first = nn.Linear(4, 16)
        torch.nn.init.constant_(first.bias, 100)
        return nn.Sequential(first, nn.LayerNorm(16), nn.Linear(16, 1))


def test_an_uncured_error_reaches_the_log_the_summary_and_the_report(tmp_path, caplog):
    fit(Offset, tmp_path, "precision=bf16", "precision.on_overflow=skip", "trainer.max_steps=1")
    size = toy.summary(tmp_path)["precision"]["uncured_error"]
    assert size > 0.12 and steps(tmp_path, "inaccurate")[0] == 1
    assert f"relative error of {size:.1%} against fp32" in caplog.text
    assert f"relative error of {100 * size:.3g}% against fp32" in Page(tmp_path).source
