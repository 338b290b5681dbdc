import shutil
import zipfile

import numpy as np
import pytest
import torch

import safetrain
from safetrain.errors import ConfigError
from safetrain.recipes.world_model.spaces import Spaces
from safetrain.recipes.world_model.trainer import OfflineTrainer
from tests.recipes.world_model.samples import TINY, as_chunk, episode, episode_folder


def recordings(folder, *overrides):
    arguments = ("recipe=dreamer_offline", f"data.train={folder}", *TINY, *overrides)
    return OfflineTrainer(safetrain.load_config(*arguments)).recordings


@pytest.mark.parametrize("convert", [dict, as_chunk])
def test_in_both_conventions_a_rows_action_is_the_one_that_led_to_it(tmp_path, convert):
    torch.manual_seed(0)
    data = recordings(episode_folder(tmp_path / "data", convert=convert), "trainer.batch_size=200")
    batch = next(iter(data))
    moved, goes_on = batch["vector"].diff(dim=0)[..., 0], ~batch["is_first"][1:]

    assert (data.spaces.vector_size, data.spaces.action_size) == (1, 2)
    assert torch.equal(moved[goes_on], (batch["action"][1:] @ torch.tensor([-1.0, 1]))[goes_on])


def test_images_stay_uint8_and_observations_can_be_chosen(tmp_path):
    def with_image(steps):
        return steps | {"image": np.full((12, 64, 64, 3), 200, np.uint8), "log_x": np.ones(12)}

    folder = episode_folder(tmp_path / "data", convert=with_image)
    assert recordings(folder).spaces == Spaces(1, 3, 2, discrete=False)
    batch = next(iter(recordings(folder, "data.observations=[image]")))
    assert "vector" not in batch
    assert torch.equal(batch["image"], torch.full((3, 4, 8, 8, 3), 200, dtype=torch.uint8))


def test_held_out_files_are_not_trained_on(tmp_path):
    for index in range(12):
        np.savez(tmp_path / f"{index:02}.npz", **episode() | {"reward": np.full(12, index)})
    data = recordings(tmp_path, "trainer.batch_size=500")
    held_out = {steps["reward"][0] for steps in data.held_out}
    assert len(held_out) == 2
    assert set(next(iter(data))["reward"].unique().tolist()) == set(range(12)) - held_out


def test_more_steps_than_the_capacity_gives_a_warning(tmp_path, caplog):
    data = recordings(episode_folder(tmp_path / "data"), "replay.capacity=20")
    assert len(data.replay) == 20
    assert "has 36 steps, and only the last 20" in caplog.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"reward": None}, "no key 'reward'"),
        ({"position": None}, "no observation"),
        ({"action": np.zeros((11, 2))}, "'action' has 11 rows, but 'reward' has 12"),
        ({"reward": np.where(np.arange(12) == 7, np.nan, 0)}, "'reward' is not finite in row 7"),
        ({"reward": np.full(12, np.inf, np.float16)}, "'reward' is not finite in row 0"),
        ({"position": np.full(12, 1e300)}, "'position' is not finite"),
        ({"reward": np.zeros((12, 2))}, "not one number a row"),
        ({"reward": np.float32(1)}, "'reward' has no rows"),
        ({"position": np.array(["a"] * 12)}, "not numbers"),
        ({"position": np.array([[1], [1, 2]] * 6, object)}, "plain arrays"),
        ({"action": np.full(12, -1)}, "negative index"),
        ({"action": np.where(np.arange(12) == 5, 10**12, 0)}, "1,000,000,000,000 in row 5"),
        ({"action": np.full(12, 2**63 + 1, np.uint64)}, "in row 0, and the limit is 65,535"),
        ({"action": np.zeros((12, 3))}, r"'action' is numbers of shape \(3,\), but in .*000"),
        ({"speed": np.zeros(12)}, "'speed' is .* it is missing"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, changes, message):
    folder = episode_folder(tmp_path / "data")
    steps = {key: value for key, value in (episode() | changes).items() if value is not None}
    np.savez(folder / "002.npz", **steps)
    with pytest.raises(ConfigError, match=rf"002\.npz.*{message}"):
        recordings(folder)


def test_damage_anywhere_in_a_file_is_named_or_harmless(tmp_path):
    folder = episode_folder(tmp_path / "data")
    path, reader = folder / "001.npz", recordings(folder).reader
    content, intact = path.read_bytes(), reader.read(path)
    for place in range(0, len(content), 7):
        path.write_bytes(content[:place])
        with pytest.raises(ConfigError, match=r"001\.npz"):
            reader.read(path)
        path.write_bytes(content[:place] + bytes([content[place] ^ 255]) + content[place + 1 :])
        try:
            np.testing.assert_equal(reader.read(path), intact)
        except ConfigError as error:
            assert "001.npz" in str(error)


def test_a_header_that_claims_more_than_any_memory_is_named(tmp_path):
    folder = episode_folder(tmp_path / "data")
    header = {"descr": "<f4", "fortran_order": False, "shape": (12, 10**16)}
    with zipfile.ZipFile(folder / "001.npz", "a") as archive, archive.open("x.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(ConfigError, match=r"001\.npz does not fit in memory"):
        recordings(folder)


def test_the_largest_action_index_is_one_hot_in_batches_alone(tmp_path):
    np.savez(tmp_path / "0.npz", **episode() | {"action": np.full(12, 65_535, np.uint16)})
    data = recordings(tmp_path)
    assert data.spaces.action_size == 65_536
    assert data.held_out[0]["action"].ndim == 1
    assert next(iter(data))["action"][..., -1].all() and data.windows()["action"][..., -1].all()


def test_a_folder_without_enough_steps_is_explained(tmp_path):
    with pytest.raises(ConfigError, match="is not a folder"):
        recordings(tmp_path / "absent")
    with pytest.raises(ConfigError, match=r"no \.npz file"):
        recordings(tmp_path)
    with pytest.raises(ConfigError, match=r"has 36 steps.*replay\.length"):
        recordings(episode_folder(tmp_path / "data"), "replay.length=50")


def numbered(folder, *names):
    """Files whose rewards say which they are."""
    for number, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("wb") as file:
            np.savez(file, **episode() | {"reward": np.full(12, number)})


def rewards(folder, *overrides):
    """Those that are trained on, and those that are scored."""
    data = recordings(folder, "trainer.batch_size=2000", *overrides)
    scored = np.concatenate([steps["reward"] for steps in data.held_out])
    return set(next(iter(data))["reward"].unique().tolist()), set(scored.tolist())


@pytest.mark.parametrize(
    ("train", "scored", "expected"),
    [
        ("all", "all/inner", ({0, 1}, {2})),
        ("all", "link", ({0, 1}, {2})),
        ("all", "copy", ({0, 1}, {2})),
        ("all/inner", "all", ({2}, {0, 1})),
        ("all", "all", ({0, 1}, {2})),
    ],
)
def test_no_file_is_both_trained_on_and_scored(tmp_path, train, scored, expected):
    numbered(tmp_path, "all/a.npz", "all/b.npz", "all/inner/c.npz")
    (tmp_path / "link").symlink_to(tmp_path / "all/inner")
    shutil.copytree(tmp_path / "all/inner", tmp_path / "copy")
    assert rewards(tmp_path / train, f"data.eval={tmp_path / scored}") == expected


def test_a_lone_file_is_scored_on_its_end(tmp_path):
    np.savez(tmp_path / "0.npz", **episode(300))
    assert rewards(tmp_path) == (set(range(270)), set(range(270, 300)))


def test_links_and_capitals_are_followed_and_the_trash_is_not(tmp_path):
    kept = ("data/a.NPZ", "elsewhere/b.npz", "data/z.npz")
    numbered(tmp_path, *kept, "data/.Trash-1000/c.npz", "data/$RECYCLE.BIN/d.npz")
    for name, target in {"linked": "elsewhere", "twice": "elsewhere", "loop": "data"}.items():
        (tmp_path / "data" / name).symlink_to(tmp_path / target)
    assert rewards(tmp_path / "data") == ({0, 1}, {2})
    assert len(recordings(tmp_path / "data").replay) == 24


def test_a_column_of_integers_is_a_choice_of_action(tmp_path):
    def as_column(steps):
        return steps | {"action": np.arange(12)[:, None] % 3}

    folder = episode_folder(tmp_path / "data", convert=as_column)
    assert recordings(folder).spaces == Spaces(1, 0, 3, discrete=True)
    assert recordings(folder, "data.by_shape=false").spaces == Spaces(1, 0, 1, discrete=False)


PIXELS = np.random.default_rng(0).integers(256, size=(12, 8, 8, 3))


@pytest.mark.parametrize(
    ("stored", "overrides"),
    [
        (PIXELS, ()),
        (PIXELS / 255, ()),
        ((PIXELS / 255 - 0.5).astype(np.float32), ()),
        (np.moveaxis(PIXELS / 127.5 - 1, -1, 1), ()),
        (PIXELS.astype(np.float16), ()),
        (PIXELS * 257.0, ("data.pixel_range=[0,65535]",)),
    ],
)
def test_a_picture_is_one_however_it_is_stored(tmp_path, stored, overrides):
    folder = episode_folder(tmp_path / "data", convert=lambda steps: steps | {"camera": stored})
    np.testing.assert_equal(recordings(folder, *overrides).held_out[0]["image"], PIXELS)


def test_pixels_of_an_unknown_range_are_refused_and_a_matrix_stays_a_vector(tmp_path):
    odd = episode_folder(tmp_path / "odd", convert=lambda steps: steps | {"x": PIXELS - 100.0})
    with pytest.raises(ConfigError, match=r"from -100 to 155; set data\.pixel_range"):
        recordings(odd)
    flat = episode_folder(tmp_path / "flat", convert=lambda s: s | {"x": PIXELS[..., 0] - 100.0})
    assert recordings(flat).spaces.vector_size == 65
