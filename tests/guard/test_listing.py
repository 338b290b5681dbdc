"""The one way in which changes are noticed, against plain copies of everything."""

import collections
import dataclasses
import random

import numpy as np
import pytest
from torch import nn

from safetrain.compat import cpython
from safetrain.guard.state.contents import items_of, refill
from safetrain.runtime import random_streams
from safetrain.runtime.listing import Listing, Variable

KINDS = dict, collections.OrderedDict, collections.Counter, list, collections.deque, set


def edit(target, rng):
    """Equal values that are other objects are among the edits."""
    value, key = rng.choice([1, 1.0, True, None, "a", ()]), rng.choice("abc")
    if isinstance(target, Variable):
        target.set(value)
    elif isinstance(target, dict):
        if key in target and rng.random() < 0.5:
            target[rng.choice("abc")] = target.pop(key)  # The same value, perhaps renamed or moved.
            target.pop(rng.choice("abcd"), None)
        else:
            target[key] = value
    elif target and rng.random() < 0.5:
        target.pop()
    else:
        (target.add if isinstance(target, set) else target.append)(value)


def described(target):
    items = items_of(target)
    if isinstance(target, set) or "_modules" in items:  # Their order means nothing.
        return sorted(map(repr, items.items() if isinstance(items, dict) else items))
    return repr(items)


@pytest.mark.parametrize("seed", range(60))
def test_every_edit_is_found_and_can_be_undone(seed):
    rng = random.Random(seed)
    containers = [rng.choice(KINDS)() for _ in range(8)]
    slotted = dataclasses.make_dataclass("Slotted", ["v"], slots=True)(0)
    owners = {"v": 0}, slotted, type("Settings", (), {"v": 0})
    variables = [Variable(each, "v") for each in owners]
    modules = [vars(nn.Module()) for _ in range(3)]
    targets = [*containers, *variables, *modules]
    for _ in range(25):
        edit(rng.choice(targets), rng)
    listing = Listing(containers, variables, modules)
    for _ in range(10):
        reading, before = listing.read(), list(map(described, targets))
        for _ in range(rng.randrange(4)):
            edit(rng.choice(targets), rng)
        changes = reading.listing.changes(reading)
        edited = {id(x) for x, was in zip(targets, before, strict=True) if described(x) != was}
        extra = [each for each, _ in changes if id(each) not in edited]
        assert all(isinstance(each, set) for each in extra)
        for change in changes:
            refill(*change)
        assert list(map(described, targets)) == before
        edit(rng.choice(targets), rng)


def test_an_item_that_moves_to_the_next_container_is_a_change():
    first, second = [1, 2], [3]
    reading = Listing([first, second]).read()
    second.insert(0, first.pop())
    assert reading.listing.changes(reading) == [(first, [1, 2]), (second, [3])]


def test_ids_are_pythons_own():
    values = (*range(1000), None, "text", [])
    assert memoryview(cpython.ids(values)).cast("P").tolist() == list(map(id, values))


@pytest.mark.parametrize("seed", range(5))
def test_a_capture_of_the_random_streams_is_never_stale(seed):
    draws = [random.random, lambda: random.gauss(0, 1), np.random.rand, np.random.randn]
    draws += [lambda: random.seed(1), lambda: np.random.seed(1), int]
    with random_streams.set_aside():
        for draw in random.Random(seed).choices(draws, k=60):
            draw()
            state = random_streams.capture()
            assert state["python"] == random.getstate()
            np.testing.assert_equal(state["numpy"], np.random.get_state(legacy=False))
