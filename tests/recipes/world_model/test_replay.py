import numpy as np
import pytest
import torch

from safetrain.errors import ConfigError
from safetrain.recipes.world_model.replay import Replay


def numbered(start, stop, streams=2):
    """Steps whose reward is their time, plus 1000 times their stream."""
    reward = np.arange(start, stop)[:, None] + 1000.0 * np.arange(streams)
    image = np.zeros((*reward.shape, 2, 2, 1), np.uint8)
    return {"reward": reward, "image": image, "is_first": np.zeros(reward.shape, bool)}


@pytest.mark.parametrize("seed", range(10))
def test_samples_are_exactly_the_unbroken_runs_among_the_newest_steps(seed):
    torch.manual_seed(seed)
    replay, written = Replay(capacity=20, streams=2), 0
    for count in np.random.default_rng(seed).integers(3, 14, size=4):
        replay.extend(numbered(written, written + count))
        written += count
        batch = replay.sample(400, length=3)

        assert (np.diff(batch["reward"], axis=0) == 1).all()
        starts = numbered(max(0, written - 10), written - 2)["reward"]
        assert set(batch["reward"][0]) == set(starts.ravel())
        assert batch["image"].dtype == np.uint8


def test_sampling_marks_the_start_of_a_sequence_in_the_batch_alone():
    replay = Replay(capacity=20, streams=2)
    replay.extend(numbered(0, 10))
    for _ in range(3):
        assert replay.sample(50, length=3)["is_first"].sum(1).tolist() == [50, 0, 0]


@pytest.mark.parametrize("written", [7, 10, 16])
def test_a_loaded_buffer_goes_on_as_the_saved_one_does(written):
    saved, loaded = Replay(20, streams=2), Replay(20, streams=2)
    for time in range(written):
        saved.extend(numbered(time, time + 1))
    loaded.load_state_dict(saved.state_dict())
    batches = []
    for replay in (saved, loaded):
        replay.extend(numbered(written, written + 2))
        torch.manual_seed(0)
        batches.append(replay.sample(30, length=4)["reward"])
    np.testing.assert_array_equal(*batches)


def test_a_smaller_buffer_loads_the_newest_steps():
    saved, loaded = Replay(20, streams=2), Replay(8, streams=2)
    saved.extend(numbered(0, 16))
    loaded.load_state_dict(saved.state_dict())
    assert (loaded.sample(1, length=4)["reward"].ravel() % 1000).tolist() == [12, 13, 14, 15]


@pytest.mark.parametrize("seed", range(5))
def test_newest_first_gives_each_new_stretch_once_and_in_order_across_loads(seed):
    replay, written, given = Replay(40, streams=2), 0, []
    for count in np.random.default_rng(seed).integers(3, 9, size=12):
        replay.extend(numbered(written, written + count))
        written += count
        while len(given) < written // 3 * 2:
            saved, replay = replay.state_dict(), Replay(40, streams=2)
            replay.load_state_dict(saved)
            given.append(replay.read(replay.draw(1, 3, newest_first=True))["reward"][0, 0])
    assert given == numbered(0, written - 2)["reward"][::3].ravel().tolist()
    assert len(set(replay.draw(200, 3, newest_first=True).rows[0])) == 18


def test_newest_first_skips_what_the_buffer_has_lost():
    replay = Replay(12, streams=2)
    for time in range(20):
        replay.extend(numbered(time, time + 1))
    batch = replay.read(replay.draw(4, 3, newest_first=True))
    assert batch["reward"][0].tolist() == [14, 1014, 17, 1017]


def test_a_buffer_that_no_machine_holds_names_the_key():
    with pytest.raises(ConfigError, match=r"lower replay\.capacity"):
        Replay(10**17, streams=2).extend(numbered(0, 1))
