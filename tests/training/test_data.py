"""Sharing out and resuming data. These classes read only a rank's number, so none is started."""

import collections
import itertools
import random
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

import safetrain
from safetrain.errors import ConfigError
from safetrain.training.config.conversion import from_data
from safetrain.training.data.evaluation import EvaluationData
from safetrain.training.data.loaders import to_device
from safetrain.training.data.training import TrainingData

CPU = torch.device("cpu")


class Numbered:
    """Each sample is its index plus a random fraction."""

    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return index + 0.5 * torch.rand((), dtype=torch.float64)


def settings(**trainer):
    return from_data(safetrain.Config, {"trainer": trainer})


def training(source, rank=0, size=1, **trainer):
    ranks = SimpleNamespace(rank=rank, size=size)
    return TrainingData(lambda: source, settings(**trainer), ranks, CPU)


@pytest.mark.parametrize("seed", range(8))
def test_ranks_together_see_what_one_sees_with_their_joint_batch(seed):
    samples, batch, size = map(random.Random(seed).randint, (1, 1, 2), (40, 5, 4))
    whole = training(Numbered(samples), batch_size=batch * size, max_epochs=2)
    shares = [
        training(Numbered(samples), r, size, batch_size=batch, max_epochs=2) for r in range(size)
    ]
    steps = list(zip(whole.batches(), *(share.batches() for share in shares), strict=True))
    assert len(steps) == whole.total_steps() == shares[-1].total_steps()
    for expected, *parts in steps:
        assert len({len(part) for part in parts}) == 1
        assert torch.equal(torch.cat(parts)[: len(expected)], expected)
    seen = torch.cat([expected for expected, *_ in steps]).long().tolist()
    assert sorted(seen[:samples]) == sorted(seen[samples:]) == list(range(samples))


def test_epochs_differ_and_leave_the_global_stream_alone():
    state = torch.get_rng_state()
    first, second = training(Numbered(30), batch_size=30, max_epochs=2).batches()
    assert first.long().tolist() != second.long().tolist()
    assert not set(first.tolist()) & set(second.tolist())
    assert torch.equal(torch.get_rng_state(), state)


def test_a_position_carries_over_to_another_batch_size():
    whole = torch.cat(list(training(Numbered(20), batch_size=4, max_epochs=2).batches()))
    before = training(Numbered(20), batch_size=4, max_epochs=2)
    head = list(itertools.islice(before.batches(), 7))
    after = training(Numbered(20), batch_size=3, max_epochs=2)
    after.position = before.position
    assert torch.equal(torch.cat([*head, *after.batches()]), whole)


def test_a_users_batch_sampler_and_collation_are_kept():
    loader = DataLoader(range(9), batch_sampler=[[0], [1, 2, 3], [4, 5]], collate_fn=tuple)
    shares = [list(training(loader, rank, 2).batches()) for rank in range(2)]
    assert shares == [[(0,), (4, 5)], [(1, 2, 3), (4, 5)]]


def test_a_distributed_sampler_is_not_shared_out_twice():
    def epochs(rank):
        sampler = DistributedSampler(range(8), 2, rank)
        loader = DataLoader(range(8), 4, sampler=sampler, collate_fn=set)
        return list(training(loader, rank, 2, max_epochs=2).batches())

    zero, one = epochs(0), epochs(1)
    assert zero[0] | one[0] == zero[1] | one[1] == set(range(8))
    assert zero[0] != zero[1]


def test_ranks_take_turns_at_an_iterable():
    assert [list(training("abcde", rank, 2).batches()) for rank in (0, 1)] == [[*"ace"], [*"bde"]]


@pytest.mark.parametrize(
    "source",
    [
        Numbered(7),
        torch.arange(7).split(3),
        DataLoader(range(7), 2, sampler=DistributedSampler(range(7), 3, 0)),
    ],
)
def test_evaluation_has_each_sample_once(source):
    data = EvaluationData(lambda: source, settings(batch_size=2), CPU)
    batches = [pair for rank in range(3) for pair in data.batches(rank, 3)]
    assert all(len(batch) == count for batch, count in batches)
    assert sorted(torch.cat([batch for batch, _ in batches]).long().tolist()) == list(range(7))


class Unreadable(Numbered):
    def __getitem__(self, index):
        raise ConfigError("x.png is corrupt")


def test_a_datasets_error_comes_out_of_a_worker_in_one_line():
    with pytest.raises(ConfigError, match=r"^x\.png is corrupt$"):
        next(training(Unreadable(4), workers=1).batches())
    assert not torch.multiprocessing.active_children()


def test_nested_batches_move_to_the_device():
    @dataclass(frozen=True)
    class Record:
        x: torch.Tensor

    x, pair = torch.ones(1), collections.namedtuple("Pair", "a b")
    batch = {"list": [x, "text"], "pair": pair(x, 3), "record": Record(x)}
    moved = to_device(batch, torch.device("meta"))
    assert all(t.is_meta for t in (moved["list"][0], moved["pair"].a, moved["record"].x))
    assert (moved["list"][1], moved["pair"].b) == ("text", 3)
    assert batch["record"].x is x
