"""Checkpoints: exact resumes, damage, signals, full disks and other processes."""

import collections
import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler

from safetrain import plain_state
from safetrain.errors import ConfigError, DivergenceError, Interrupted, RunFolderError
from safetrain.training.checkpoints import encoding, store
from tests.training import toy
from tests.training.test_trainer import Loud, ThreeAdams, TwoLosses, settings_of
from tests.training.toy import Points, Toy, assert_same_run, checkpoint, fit, resume, rows

SAVING = (
    "trainer.max_steps=12",
    "trainer.checkpoint_every=1",
    "trainer.keep_checkpoints=99",
    "trainer.eval_every=4",
    "scheduler.name=one_cycle",
    "precision.loss_scale.growth_interval=3",
    "precision.loss_scale.init=1024",
    "precision.audit_every=5",
)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    fit(Toy, folder, *SAVING)
    return folder


@pytest.mark.parametrize("step", [0, 3, 5, 8, 12])
def test_a_resume_ends_with_the_same_bits_and_record(run, tmp_path, step):
    copy = toy.killed_after(run, step, tmp_path / "copy")
    with (copy / "metrics.jsonl").open("a") as file:
        file.write('{"step": 13, "ki')
    resume(Toy, copy)
    assert_same_run(copy, run)


def test_loader_workers_change_no_bit(run, tmp_path):
    resume(Toy, toy.killed_after(run, 3, tmp_path / "copy"), "trainer.workers=2")
    assert_same_run(tmp_path / "copy", run)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(Points(20, noise=0.1))


class Counting(IterableDataset):
    """A stream of samples that knows its own position."""

    position = 0

    def __iter__(self):
        while True:
            self.position += 1
            yield torch.randn(4), torch.tensor([math.sin(self.position)])

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Replay:
    """Data that manages itself, as an agent's replay buffer does."""

    def __init__(self):
        self.seen, self.rng = np.zeros((0, 4), np.float32), np.random.default_rng(0)

    def __iter__(self):
        while True:
            self.seen = np.concatenate([self.seen, torch.randn(1, 4).numpy()])
            x = torch.from_numpy(self.rng.choice(self.seen, 4))
            yield x, x[:, :1]

    def state_dict(self):
        return {"seen": self.seen, "rng": self.rng.bit_generator.state}

    def load_state_dict(self, state):
        self.seen, self.rng.bit_generator.state = state["seen"], state["rng"]


def weighted_loader():
    sampler = WeightedRandomSampler(torch.rand(20), 20, generator=torch.Generator())
    return DataLoader(Points(20, noise=0.1), batch_size=4, sampler=sampler)


def with_data(build):
    return type("WithData", (Toy,), {"train_data": lambda self: build()})


class Stateful(Toy):
    """Running statistics, a parameter outside the model, extra state and a torch schedule."""

    def build_model(self):
        self.gain, self.history = torch.ones((), requires_grad=True), []
        return nn.Sequential(nn.BatchNorm1d(4), super().build_model())

    def build_optimizers(self):
        return torch.optim.AdamW([*self.model.parameters(), self.gain], 0.01)

    def build_schedulers(self):
        return torch.optim.lr_scheduler.MultiStepLR(self.optimizers["main"], [2, 9])

    def compute_loss(self, batch):
        return (self.gain * self.model(batch[0]) - batch[1]).square().mean()

    def training_step(self, batch):
        self.history.append(super().training_step(batch)["loss"].item())
        return {"total": sum(self.history)}

    def extra_state(self):
        return {"history": self.history}

    def load_extra_state(self, state):
        self.history = state["history"]


KINDS = {
    "generator": with_data(lambda: ((torch.randn(4, 4), torch.rand(4, 1)) for _ in range(5))),
    "iterable dataset": with_data(Stream),
    "own sampler": with_data(weighted_loader),
    "stream with state": with_data(Counting),
    "own state": with_data(Replay),
    "promotions": Loud,
    "two optimizers": TwoLosses,
    "extra state": Stateful,
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_data_and_state_resumes_exactly(tmp_path, kind):
    settings = ("trainer.accumulate=2", "trainer.max_steps=6", "trainer.checkpoint_every=3")
    fit(KINDS[kind], tmp_path / "run", *SAVING, *settings)
    resume(KINDS[kind], toy.killed_after(tmp_path / "run", 3, tmp_path / "copy"))
    assert_same_run(tmp_path / "copy", tmp_path / "run")


def test_a_longer_run_follows_the_longer_schedule(run, tmp_path):
    shutil.copytree(run, tmp_path / "copy")
    resume(Toy, tmp_path / "copy", "trainer.max_steps=16")
    fit(Toy, tmp_path / "long", *SAVING, "trainer.max_steps=16", "trainer.checkpoint_every=0")
    resumed, whole = (rows(tmp_path / name, "train") for name in ("copy", "long"))
    assert [row["step"] for row in resumed] == list(range(1, 17))
    assert [row["lr"] for row in resumed[12:]] == [row["lr"] for row in whole[12:]]


@pytest.mark.parametrize(("before", "after"), [(2, 4), (4, 2), (3, 7)])
def test_a_new_batch_size_reckons_the_remaining_epochs_anew(tmp_path, before, after):
    settings = "trainer.max_epochs=2", "scheduler.name=one_cycle", "trainer.checkpoint_every=4"
    settings += "trainer.keep_checkpoints=9", f"trainer.batch_size={before}"
    fit(Toy, tmp_path / "run", *settings)
    copy = toy.killed_after(tmp_path / "run", 4, tmp_path / "copy")
    trainer = resume(Toy, copy, f"trainer.batch_size={after}")
    assert 0 <= trainer.total_steps - trainer.step <= 1


def test_a_resume_may_change_precision_and_the_keys_declared_resumable(run, tmp_path):
    copy = toy.killed_after(run, 8, tmp_path / "copy")
    resume(Toy, copy, "precision=fp32", "note=hello")
    assert toy.summary(copy)["precision"]["dtype"] == "fp32"
    torch.testing.assert_close(toy.weights(copy), toy.weights(run), rtol=0, atol=1e-3)
    assert resume(Toy, copy).config.precision.dtype == "fp32"


def test_eps_follows_the_precision_of_each_resume(tmp_path):
    fit(ThreeAdams, tmp_path, "precision=fp32", "trainer.max_steps=1")
    for steps, (dtype, eps) in enumerate([("fp16", 1e-7), ("fp16", 1e-7), ("bf16", 1e-8)], 2):
        trainer = resume(ThreeAdams, tmp_path, f"precision={dtype}", f"trainer.max_steps={steps}")
        assert settings_of(trainer, "eps") == [eps, eps, 1e-8]
    assert settings_of(resume(ThreeAdams, tmp_path, "precision=fp16"), "eps") == [1e-7, 1e-7, 1e-8]


@pytest.mark.parametrize("change", ["width=9", "seed=1", "optimizer.lr=0.5", "optimizer.name=sgd"])
def test_an_incompatible_change_names_the_key_and_touches_nothing(run, change):
    before = (run / "config.yaml").read_bytes()
    with pytest.raises(ConfigError, match=rf"^{change.split('=')[0]} is .* was saved with"):
        resume(Toy, run, change)
    assert (run / "config.yaml").read_bytes() == before


def test_the_last_few_and_the_best_are_kept(tmp_path):
    class PeaksEarly(Toy):
        def evaluate(self):
            return {"accuracy": -abs(self.step - 3)}

    keeping = ("trainer.keep_checkpoints=2", "trainer.checkpoint_every=2", "trainer.eval_every=3")
    fit(PeaksEarly, tmp_path, "trainer.max_steps=9", "trainer.monitor=accuracy", *keeping)
    assert toy.saved_steps(tmp_path) == [3, 8, 9]
    assert tmp_path / toy.summary(tmp_path)["best"]["checkpoint"] == checkpoint(tmp_path, 3)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("model.safetensors", flip_a_bit),
        ("updates.pt", lambda path: os.truncate(path, 100)),
        ("ranks.pt", Path.unlink),
        ("manifest.json", lambda path: os.truncate(path, 0)),
    ],
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(run, tmp_path, caplog, name, damage):
    copy = toy.killed_after(run, 10, tmp_path / "copy")
    damage(checkpoint(copy, 10) / name)
    resume(Toy, copy)
    assert f"step-00000010 is damaged: {name}" in caplog.text
    assert "using step-00000009" in caplog.text
    assert_same_run(copy, run)


def test_with_no_intact_checkpoint_nothing_is_overwritten(run, tmp_path):
    copy = toy.killed_after(run, 1, tmp_path / "copy")
    flip_a_bit(checkpoint(copy, 1) / "run.pt")
    with pytest.raises(RunFolderError, match="no earlier checkpoint is intact"):
        resume(Toy, copy)
    assert rows(copy) == rows(run)


@pytest.mark.parametrize("name", ["config.yaml", "checkpoints/step-00000002/manifest.json"])
def test_a_newer_format_is_refused_by_name(run, tmp_path, name):
    path = toy.killed_after(run, 2, tmp_path / "copy") / name
    path.write_text(re.sub(r": \d", ": 3", path.read_text(), count=1))
    with pytest.raises(RunFolderError, match="has format version 3"):
        resume(Toy, tmp_path / "copy")


def test_a_checkpoint_that_holds_code_is_not_unpickled(run, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    saved = checkpoint(toy.killed_after(run, 1, tmp_path / "copy"), 1)
    torch.save(MakesAFolder(), saved / "run.pt")
    (saved / "manifest.json").write_text(json.dumps({"format_version": 1, "sha256": {}}))
    with pytest.raises(RunFolderError, match="more than data"):
        resume(Toy, tmp_path / "copy")
    assert not (tmp_path / "ran").exists()


def test_state_comes_back_with_its_types(tmp_path):
    state = {
        "arrays": [np.arange(6, dtype=np.uint8).reshape(2, 3).T, np.zeros((0, 2)), np.array(1.5)],
        "unusual": (np.array(["ab", "c"]), np.array([True]), np.broadcast_to(np.int16(3), (2,))),
        "scalars": (np.float32(0.1), np.int64(7), 2**100, math.inf, None, b"", b"\x00\xff", "é"),
        (1, "key"): collections.Counter({3: 2}),
    }
    encoding.write(plain_state.encode(state, "state"), tmp_path / "state.pt")
    assert repr(encoding.read(tmp_path / "state.pt")) == repr(state)


def test_state_that_cannot_be_saved_is_named_after_the_first_step(tmp_path):
    class Hoarder(Toy):
        def extra_state(self):
            return {"things": [1, object()]}

    trainer = toy.make(Hoarder, tmp_path, "trainer.max_steps=9")
    with pytest.raises(ConfigError, match=r"extra_state\.things\.1, of type object"):
        trainer.fit()
    assert trainer.step == 1


def test_a_non_finite_state_is_never_saved(tmp_path):
    class Breaks(Toy):
        def training_step(self, batch):
            super().training_step(batch)
            if self.step == 3:
                self.model[0].bias.data[0] = math.inf

    with pytest.raises(DivergenceError, match=r"0\.bias is not finite.* saved in .*step-00000002"):
        fit(Breaks, tmp_path, "trainer.checkpoint_every=2")
    assert toy.saved_steps(tmp_path) == [2]
    assert not (tmp_path / "model.safetensors").exists()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_finishes_the_step_saves_and_says_how_to_resume(run, tmp_path, number):
    class Signalled(Toy):
        def training_step(self, batch):
            if self.step == 2:
                for worker in torch.multiprocessing.active_children():
                    os.kill(worker.pid, number)
                signal.raise_signal(number)
            return super().training_step(batch)

    handler = signal.getsignal(number)
    with pytest.raises(Interrupted, match=f"{number.name}: saved step 3.*resume={tmp_path}"):
        fit(Signalled, tmp_path, *SAVING, "trainer.checkpoint_every=0", "trainer.workers=1")
    assert signal.getsignal(number) is handler
    assert not torch.multiprocessing.active_children()
    resume(Toy, tmp_path, "trainer.workers=0")
    assert_same_run(tmp_path, run)


def test_a_full_disk_harms_no_earlier_checkpoint(tmp_path):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    class Fills(Toy):
        def training_step(self, batch):
            if self.step == 3:  # Writing then fails part of the way through a file.
                resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
            return super().training_step(batch)

    settings = ("width=128", "trainer.checkpoint_every=2", "trainer.keep_checkpoints=1")
    try:
        with pytest.raises(RunFolderError, match=r"step-00000004.*free some disk space.*resume="):
            fit(Fills, tmp_path, *settings)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list((tmp_path / "checkpoints").iterdir()) == [checkpoint(tmp_path, 2)]
    assert store.find_damage(checkpoint(tmp_path, 2)) is None
    resume(Toy, tmp_path)
    assert [row["step"] for row in rows(tmp_path, "train")] == [1, 2, 3, 4, 5]


def test_an_error_in_evaluation_loses_no_step(run, tmp_path):
    class Fails(Toy):
        def evaluate(self):
            raise KeyError("typo")

    with pytest.raises(KeyError):
        fit(Fails, tmp_path, *SAVING, "trainer.checkpoint_every=0")
    assert (toy.summary(tmp_path)["status"], toy.saved_steps(tmp_path)) == ("failed", [4])
    resume(Toy, tmp_path)
    assert_same_run(tmp_path, run)


def test_a_resume_cannot_go_back(run):
    with pytest.raises(ConfigError, match="allow 5 steps, and the run is at step 12"):
        resume(Toy, run, "trainer.max_steps=5")


def test_a_new_run_refuses_a_folder_that_holds_one(run):
    with pytest.raises(RunFolderError, match="already holds a run; continue it with resume="):
        fit(Toy, run)


def test_two_processes_cannot_share_a_folder(run, tmp_path):
    copy = toy.killed_after(run, 11, tmp_path / "copy")
    hold = "import filelock, sys\nwith filelock.FileLock(sys.argv[1]): input('held\\n')"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", hold, copy / ".lock"], **pipes) as other:
        other.stdout.readline()
        try:
            with pytest.raises(RunFolderError, match="in use by another process"):
                resume(Toy, copy)
        finally:
            other.kill()
    assert resume(Toy, copy).step == 12


def test_the_version_1_run_folder_resumes(tmp_path):
    """Never regenerate the fixture: it stands for the runs that users have on their disks."""
    fixture = Path(__file__).parent / "fixtures"
    shutil.copytree(fixture / "run-version-1", tmp_path / "run")
    resume(Toy, tmp_path / "run", toy.CPU)  # Where it was saved. A GPU draws other dropout masks.
    assert [row["step"] for row in rows(tmp_path / "run", "train")] == list(range(1, 9))
    expected = json.loads((fixture / "run-version-1-final-weights.json").read_text())
    expected = {name: torch.tensor(values) for name, values in expected.items()}
    torch.testing.assert_close(toy.weights(tmp_path / "run"), expected, rtol=0, atol=2e-4)
