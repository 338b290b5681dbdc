"""``eval_data()`` as a dict of several sets."""

import pytest
import torch
import torch.nn.functional as F

from safetrain.errors import ConfigError
from tests.training import toy
from tests.training.toy import Points, Toy, fit


class TwoSets(Toy):
    """A dataset, and a generator, which serves only once."""

    def eval_data(self):
        far = torch.utils.data.DataLoader(Points(7), 3)
        return {"near": Points(11), "far": ((3 * x, y) for x, y in far), "absent": None}


def test_each_set_has_its_own_metrics_at_every_evaluation(tmp_path):
    trainer = fit(TwoSets, tmp_path, "precision=fp32", "trainer.eval_every=2")
    names = ["step", "kind", "near/loss", "near/mae", "far/loss", "far/mae"]
    assert [list(row) for row in toy.rows(tmp_path, "eval")] == [names] * 3
    for name, size, factor in [("near", 11, 1), ("far", 7, 3)]:
        x, y = torch.utils.data.default_collate(list(Points(size)))
        expected = F.mse_loss(trainer.model.cpu().eval()(factor * x), y).item()
        assert toy.summary(tmp_path)["metrics"][f"{name}/loss"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("monitor", "metric"), [("null", "near/loss"), ("mae", "near/mae"), ("far/mae", "far/mae")]
)
def test_a_monitor_without_a_set_is_the_first_sets(tmp_path, monitor, metric):
    fit(TwoSets, tmp_path, f"trainer.monitor={monitor}", "trainer.eval_every=2")
    best = toy.summary(tmp_path)["best"]
    lowest = min(row[metric] for row in toy.rows(tmp_path, "eval"))
    assert (best["metric"], best["value"]) == (metric, lowest)


def test_a_misspelt_set_and_an_empty_one_are_named(tmp_path):
    with pytest.raises(ConfigError, match=r"gives near/loss, near/mae, far/loss, far/mae\. Step 1"):
        fit(TwoSets, tmp_path / "misspelt", "trainer.monitor=fra/mae")
    hollow = type("Hollow", (Toy,), {"eval_data": lambda self: {"a": Points(3), "b": Points(0)}})
    with pytest.raises(ConfigError, match=r"eval_data\(\)\['b'\] returned an empty"):
        fit(hollow, tmp_path / "empty")
