"""The recipes under torchrun. They share one launch, which takes far longer than their runs."""

import json

import pytest
import torch

from safetrain.__main__ import main
from tests.recipes.super_resolution.samples import photo_folder
from tests.recipes.world_model.samples import TINY_AGENT
from tests.training import toy

EACH_COMMAND = """
import json, sys
from safetrain.__main__ import main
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
    (folder / "each.py").write_text(EACH_COMMAND)
    result = toy.torchrun(folder / "each.py", json.dumps(commands))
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
