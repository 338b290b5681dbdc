"""The recipes under torchrun. They share one launch, which takes far longer than their runs."""

import json
import shutil
import sys

import pytest
import torch

from safetrain.__main__ import main
from tests.recipes.super_resolution.samples import photo_folder
from tests.recipes.world_model.samples import TINY_AGENT, TINY_OFFICIAL
from tests.training import toy

pytestmark = pytest.mark.slow

EACH_COMMAND = """
import json, sys, pytest
from safetrain.__main__ import main
from tests.training import toy
toy.leave_out_charts(pytest.MonkeyPatch())
sys.exit(any(map(main, json.loads(sys.argv[1]))))
"""


def edsr(root, name, batch_size):
    model = ["recipe=edsr", "model.width=8", "model.blocks=2", "precision=fp32"]
    data = [f"data.train={root / 'photos'}", f"data.eval={root / 'photos'}", "data.patch=8"]
    training = ["trainer.max_steps=3", "optimizer.name=sgd", "optimizer.lr=0.1"]
    return [
        *model,
        *data,
        *training,
        f"trainer.batch_size={batch_size}",
        f"output_dir={root / name}",
    ]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    photo_folder(folder / "photos")
    steps = ["trainer.max_steps=6", "trainer.checkpoint_every=3", "precision.audit_every=0"]
    commands = [edsr(folder, "two", 4), [*TINY_AGENT, *steps, f"output_dir={folder / 'dreamer'}"]]
    commands.append(["task=eval", f"checkpoint={folder / 'two'}", f"output_dir={folder / 'eval'}"])
    # A budget of 28 frames, raised to 52, and the same run in one go.
    official = [*TINY_AGENT, *TINY_OFFICIAL, "env.time_limit=4", "precision.audit_every=0"]
    commands += [
        [*official, "env.max_frames=52", f"output_dir={folder / 'whole'}"],
        [*official, "env.max_frames=28", f"output_dir={folder / 'parts'}"],
        [f"resume={folder / 'parts'}", "env.max_frames=52"],
    ]
    result = toy.torchrun("--no-python", sys.executable, "-c", EACH_COMMAND, json.dumps(commands))
    assert result.returncode == 0, result.stderr
    return folder


def test_edsr_on_two_ranks_matches_one_with_twice_the_batch(root):
    assert main(edsr(root, "one", 8)) == 0
    torch.testing.assert_close(toy.weights(root / "two"), toy.weights(root / "one"))
    # Three pictures on two ranks: one counted twice would move this mean.
    two, one = (toy.summary(root / name)["metrics"]["bicubic_psnr"] for name in ("two", "one"))
    assert two == pytest.approx(one)
    assert len(list((root / "two" / "pictures").iterdir())) == 3


def test_the_table_of_scores_has_the_pictures_of_both_ranks(root):
    assert main(["task=eval", f"checkpoint={root / 'two'}", f"output_dir={root / 'alone'}"]) == 0
    two, one = ((root / name / "scores.csv").read_text() for name in ("eval", "alone"))
    assert two == one
    assert len(two.splitlines()) == 4


def test_a_dreamer_run_of_two_ranks_resumes_on_one(root):
    assert main([f"resume={root / 'dreamer'}", "trainer.max_steps=7"]) == 0
    assert [row["step"] for row in toy.rows(root / "dreamer", "train")] == [1, 2, 3, 4, 5, 6, 7]


def test_two_ranks_share_one_budget_and_resume_to_the_same_bits(root):
    whole, parts = root / "whole", root / "parts"
    torch.testing.assert_close(toy.weights(whole), toy.weights(parts), rtol=0, atol=0)
    # Each rank has 26 frames: 8 to fill its buffer, and 3 for each update.
    assert toy.summary(whole)["steps"] == 6
    last = toy.rows(whole, "eval_episodes")[-1]
    assert (last["frames"], last["return"]) == (52, toy.summary(whole)["metrics"]["eval_return"])


def test_frames_go_on_from_two_ranks_count_on_one(root, tmp_path):
    run = shutil.copytree(root / "whole", tmp_path / "run")
    assert main([f"resume={run}", "env.max_frames=58"]) == 0
    assert [(row["step"], row["frames"]) for row in toy.rows(run, "eval_episodes")] == [
        (6, 52),
        (8, 58),
    ]
