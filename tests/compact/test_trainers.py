"""Compact weights under safetrain's Trainer, transformers' Trainer and ``safetrain.run``."""

import json
import textwrap

import pytest
import torch

import safetrain
from tests.compact.rigs import batch, error, loss_of, masters, network, pair
from tests.launching import python
from tests.training import toy

COMPACT = "precision.weights=compact"


@pytest.mark.parametrize(
    "options", [["precision=bf16", "trainer.ema=0.999"], ["trainer.accumulate=2"]]
)
def test_the_trainer_resumes_bit_for_bit_and_saves_whole_masters(tmp_path, monkeypatch, options):
    toy.leave_out_charts(monkeypatch)
    options = [*options, "trainer.max_steps=6", "trainer.checkpoint_every=3", "optimizer.lr=1e-5"]
    options += ["trainer.clip_grad_norm=0.1"]
    trainer = toy.fit(toy.Toy, tmp_path / "run", COMPACT, *options)
    assert {each.dtype for each in trainer.model.parameters()} == {torch.bfloat16}
    toy.resume(toy.Toy, killed := toy.killed_after(tmp_path / "run", 3, tmp_path / "killed"))
    toy.assert_same_run(killed, tmp_path / "run")
    toy.fit(toy.Toy, tmp_path / "wide", *options)
    torch.testing.assert_close(
        toy.weights(killed), toy.weights(tmp_path / "wide"), rtol=0, atol=2e-5
    )


def test_transformers_trainer_gains_what_fp32_does_and_resumes_bit_for_bit(tmp_path):
    transformers = pytest.importorskip("transformers")
    from tests.integrations.models import llama

    tokens = torch.randint(4, 50, (16, 10), generator=torch.Generator().manual_seed(0))
    settings = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "save_steps": 3}
    settings |= {"max_steps": 6, "per_device_train_batch_size": 2, "learning_rate": 1e-5}

    def trained(model, folder, resume=None):
        arguments = transformers.TrainingArguments(
            tmp_path / folder, gradient_accumulation_steps=2, **settings
        )
        examples = [{"input_ids": row, "labels": row} for row in tokens]
        transformers.Trainer(model, arguments, train_dataset=examples).train(resume)
        return masters(model)

    def compact():
        return safetrain.wrap(llama(overflows=False).bfloat16(), weights="compact")

    start, found = masters(compact()), trained(compact(), "compact")
    expected = trained(llama(overflows=False).bfloat16().float(), "fp32")
    assert error(found - start, expected - start) < 0.05
    resumed = trained(compact(), "resumed", str(tmp_path / "compact" / "checkpoint-3"))
    assert torch.equal(resumed, found)


@pytest.mark.filterwarnings("ignore")
def test_lightning_steps_the_masters_through_its_closure():
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def training_step(self, data, index):
            return loss_of(self.model, *data)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-4)

    def moved(model):
        module = Module()
        module.model = model
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, gradient_clip_val=0.5, **quiet)
        trainer.fit(module, iter(map(batch, range(4))))
        return masters(model) - masters(network())

    assert error(*map(moved, pair())) < 0.03


SCRIPT = """
    import copy, json, sys, torch
    from torch import nn

    def build(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
        return model, torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9)

    def train(model, optimizer):
        x = torch.linspace(-1, 1, 64).view(8, 8)
        for _ in range(3):
            optimizer.zero_grad()
            optimizer.step(lambda: (model(x) - x).square().mean().backward())
        return nn.utils.parameters_to_vector(model.parameters()).detach()

    average = copy.deepcopy(nn.Linear(2, 2).bfloat16())
    average.bias.data.fill_(1).mul_(0.9999)
    assert (average.bias.float() < 1).all() == ("compact" in sys.argv)

    model, optimizer = build(0)
    start = nn.utils.parameters_to_vector(model.parameters()).detach()
    train(model, optimizer)
    torch.save([model.state_dict(), optimizer.state_dict()], "saved.pt")
    ends = [train(model, optimizer)]
    for order in (1, -1):
        resumed = build(1)
        for part, state in list(zip(resumed, torch.load("saved.pt")))[::order]:
            part.load_state_dict(state)
        ends.append(train(*resumed))
    print(json.dumps([str(model[0].weight.dtype), [(end - start).tolist() for end in ends]]))
"""


@pytest.mark.slow
def test_an_unedited_script_trains_and_resumes_before_its_first_call(tmp_path):
    (tmp_path / "train.py").write_text(textwrap.dedent(SCRIPT))
    _, expected = json.loads(python("train.py", cwd=tmp_path).stdout)
    command = "-m", "safetrain.run", "--weights", "compact", "train.py", "compact"
    dtype, found = json.loads(python(*command, cwd=tmp_path).stdout)
    assert dtype == "torch.bfloat16" and found[0] == found[1] == found[2]
    assert error(torch.tensor(found), torch.tensor(expected)) < 0.02
