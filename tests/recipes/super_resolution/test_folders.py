from importlib.resources import files

import pytest
from PIL import Image

from safetrain.errors import ConfigError
from safetrain.recipes.super_resolution.data import bicubic
from safetrain.recipes.super_resolution.data.folders import find_pairs
from tests.recipes.super_resolution.samples import largest_difference, photo, save, save_pair


@pytest.mark.parametrize(
    ("high", "low"),
    [
        ("DIV2K_train_HR/0001.png", "DIV2K_train_LR_bicubic/X3/0001x3.png"),
        ("HR/baby.png", "LR_bicubic/X3/babyx3.png"),
        ("GTmod12/baby.png", "LRbicx3/baby.png"),
        ("HR/caf\u00e9 1.BMP", "LR_bicubic/X3/cafe\u0301 1x3.png"),
    ],
)
def test_lr_files_are_found_from_the_root_or_the_hr_folder(tmp_path, high, low):
    expected = save_pair(tmp_path / high, tmp_path / low, scale=3)
    for folder in (tmp_path, (tmp_path / high).parent):
        [pair] = find_pairs(folder, "train", 3)
        loaded_low, loaded_high = pair.load()
        assert largest_difference(loaded_low, expected) == 0
        assert largest_difference(loaded_high, photo(39, 54)) == 0


@pytest.mark.parametrize("name", ["a.png", "HR/a.png"])
def test_lr_is_made_from_hr_where_there_are_no_lr_files(tmp_path, name):
    save(tmp_path / name, photo(41, 55))
    [pair] = find_pairs(tmp_path, "eval", 4)
    low, high = pair.load()
    assert largest_difference(high, photo(40, 52)) == 0
    assert largest_difference(low, bicubic.downscale(high, 4)) == 0


def test_div2ks_root_gives_each_split_its_own_pictures(tmp_path):
    save(tmp_path / "DIV2K_train_HR/0001.png", photo())
    save(tmp_path / "DIV2K_valid_HR/0801.png", photo())
    names = [find_pairs(tmp_path, split, 2)[0].high.path.name for split in ("train", "eval")]
    assert names == ["0001.png", "0801.png"]


def test_the_default_evaluates_on_photographs_that_it_does_not_train_on():
    train, held_out = ({p.high.path for p in find_pairs(None, s, 2)} for s in ("train", "eval"))
    assert train and held_out and train.isdisjoint(held_out)


def test_a_profile_that_the_lr_file_lacks_is_not_applied_to_hr(tmp_path):
    save_pair(tmp_path / "HR/a.png", tmp_path / "LR_bicubic/X2/ax2.png")
    with Image.open(files("skimage") / "data" / "rocket.jpg") as rocket:
        save(tmp_path / "HR/a.png", photo(41, 55), icc_profile=rocket.info["icc_profile"])
    assert largest_difference(find_pairs(tmp_path, "eval", 2)[0].load()[1], photo(40, 54)) == 0


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [
        ("HR/b.png", (40, 40), r"b\.png has no LR file"),
        ("LR_bicubic/X2/bx2.png", (20, 20), r"bx2\.png has no HR file"),
        ("LR_bicubic/X2/ax2.png", (10, 13), r"ax2\.png .* is not .*a\.png .* reduced 2 times"),
        ("HR/a.png", (5, 50), r"a\.png is under 6 pixels"),
        ("GTmod12/a.png", (24, 24), "holds GTmod12 and HR"),
    ],
)
def test_a_faulty_folder_is_refused_by_name(tmp_path, name, size, message):
    save_pair(tmp_path / "HR/a.png", tmp_path / "LR_bicubic/X2/ax2.png")
    save(tmp_path / name, photo(*size))
    with pytest.raises(ConfigError, match=message):
        find_pairs(tmp_path, "eval", 2)


def test_a_pair_of_which_one_is_turned_is_named_on_loading(tmp_path):
    save(tmp_path / "HR/a.png", photo(40, 60))
    save(tmp_path / "LR_bicubic/X2/ax2.png", photo(30, 20))
    with pytest.raises(ConfigError, match=r"ax2\.png \(20 x 30\) is not"):
        find_pairs(tmp_path, "train", 2)[0].load()
