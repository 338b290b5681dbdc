"""However a run is broken off, what it saves is a whole step."""

import contextlib
import random
import signal
import sys

import pytest
import torch

from safetrain.errors import DivergenceError, Interrupted
from safetrain.training import signals
from tests.training import toy
from tests.training.test_resume import Replay
from tests.training.test_trainer import batches, on, poisoned
from tests.training.toy import Toy, assert_same_run, fit, resume

SETTINGS = ("trainer.max_steps=4", "trainer.accumulate=2", "trainer.eval_every=2", "trainer.ema=.5")


class Agent(Toy):
    def train_data(self):
        return Replay()


@pytest.fixture(autouse=True)
def every_ctrl_c_counts(monkeypatch):
    monkeypatch.setattr(signals, "_ECHO_SECONDS", -1)


def ctrl_c(times):
    for _ in range(times):
        signal.raise_signal(signal.SIGINT)


def test_ctrl_c_that_kills_the_datas_helper_saves_no_half_made_batch(tmp_path):
    class Killed(Replay):
        def __iter__(self):
            for number, batch in enumerate(super().__iter__()):
                if number == 6:
                    ctrl_c(1)
                    raise EOFError
                yield batch

    with pytest.raises(EOFError):
        fit(on(Killed()), tmp_path / "run", *SETTINGS, "trainer.checkpoint_every=2")
    resume(Agent, tmp_path / "run")
    fit(Agent, tmp_path / "whole", *SETTINGS)
    assert_same_run(tmp_path / "run", tmp_path / "whole")


def test_data_without_state_that_fails_loses_no_step(tmp_path):
    def three():
        yield from batches(3)
        raise EOFError

    with pytest.raises(EOFError):
        fit(on(three()), tmp_path)
    assert toy.saved_steps(tmp_path) == [3]


def test_a_second_ctrl_c_that_is_swallowed_saves_nothing(tmp_path):
    class Swallows(Toy):
        def training_step(self, batch):
            with contextlib.suppress(KeyboardInterrupt):
                ctrl_c(2 * (self.step == 2))
                return super().training_step(batch)

    with pytest.raises(KeyboardInterrupt):
        fit(Swallows, tmp_path, "trainer.checkpoint_every=2")
    assert toy.saved_steps(tmp_path) == [2]


def test_divergence_within_an_accumulation_saves_the_step_of_its_good_batches(tmp_path):
    good, settings = batches(3), ("trainer.accumulate=2", "precision.max_bad_steps=2")
    with pytest.raises(DivergenceError, match="step-00000002"):
        fit(on([*good, *[poisoned(good[0])] * 4]), tmp_path / "bad", *settings)
    fit(on(good), tmp_path / "good", *settings)
    saved = toy.weights(toy.checkpoint(tmp_path / "bad", 2))
    torch.testing.assert_close(saved, toy.weights(tmp_path / "good"), rtol=0, atol=0)


def test_a_finished_run_on_data_with_state_trains_no_further(tmp_path):
    class Pass:
        position = 0

        def __iter__(self):
            for self.position in range(self.position + 1, 4):  # noqa: B020
                yield batches(3)[self.position - 1]
            self.position = 0

        def state_dict(self):
            return {"position": self.position}

        def load_state_dict(self, state):
            self.position = state["position"]

    assert fit(on(Pass()), tmp_path).step == resume(on(Pass()), tmp_path).step == 3


class Breaker:
    """Sends Ctrl-C before a given line of the Trainer's loop or of the data."""

    def __init__(self, line, times):
        self.line, self.times, self.seen = line, times, 0

    def __call__(self, frame, event, _):
        if "training" not in frame.f_code.co_filename:
            return None
        if event == "line" and signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            self.seen += 1
            ctrl_c(self.times * (self.seen == self.line))
        return self

    def fit(self, folder):
        trainer, before = toy.make(Agent, folder, *SETTINGS), sys.gettrace()
        sys.settrace(self)
        try:
            with contextlib.suppress(KeyboardInterrupt, Interrupted):
                trainer.fit()
        finally:
            sys.settrace(before)
            signal.signal(signal.SIGINT, signal.default_int_handler)


def test_ctrl_c_once_or_twice_at_any_line_resumes_to_the_same_bits(tmp_path):
    counter, generator = Breaker(0, 0), random.Random(0)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    counter.fit(tmp_path / "whole")
    for trial in range(6):
        folder = tmp_path / str(trial)
        Breaker(generator.randrange(1, counter.seen), times=1 + trial % 2).fit(folder)
        resume(Agent, folder)
        assert_same_run(folder, tmp_path / "whole")
