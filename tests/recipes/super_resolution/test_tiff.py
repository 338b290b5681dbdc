import itertools

import numpy as np
import pytest
import tifffile
from PIL import Image

from safetrain.errors import ConfigError
from safetrain.recipes.super_resolution.data.images import check_image, read_image
from tests.recipes.super_resolution.samples import largest_difference, photo

RGB = photo(21, 34)
GREY = RGB[..., 1:2]
ALPHA = np.linspace(128, 255, 21 * 34).reshape(21, 34, 1).astype(np.uint8)


def stored(pixels, dtype):
    if np.dtype(dtype).kind == "f":
        return (pixels / 255).astype(dtype)
    return (pixels / 255 * np.iinfo(dtype).max).round().astype(dtype)


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "i2", "i4", "f2", "f4", "f8"])
@pytest.mark.parametrize(
    ("photometric", "samples", "extra", "clean"),
    [
        ("minisblack", GREY, None, [GREY] * 3),
        ("miniswhite", 255 - GREY, None, [GREY] * 3),
        ("minisblack", np.dstack([GREY, ALPHA]), "unassalpha", [GREY, GREY, GREY, ALPHA]),
        ("miniswhite", np.dstack([255 - GREY, ALPHA]), "unassalpha", [GREY, GREY, GREY, ALPHA]),
        ("rgb", RGB, None, [RGB]),
        ("rgb", np.dstack([RGB, ALPHA]), "unassalpha", [RGB, ALPHA]),
        ("rgb", np.dstack([RGB * (ALPHA / 255), ALPHA]), "assocalpha", [RGB, ALPHA]),
        ("rgb", np.dstack([RGB, ALPHA]), "unspecified", [RGB]),
        ("separated", np.dstack([255 - RGB, 0 * GREY]), None, [RGB]),
    ],
)
def test_every_layout_reads_as_the_clean_file(tmp_path, dtype, photometric, samples, extra, clean):
    path, values = tmp_path / "a.tif", stored(samples, dtype)
    layouts = {"contig": values, "separate": np.moveaxis(values, 2, 0)}
    layouts = layouts if values.shape[2] > 1 else {None: values[..., 0]}
    for planes, order, compression in itertools.product(layouts, "<>", (None, "zlib")):
        options = {"planarconfig": planes, "byteorder": order, "compression": compression}
        extras = [extra] if extra else None
        tifffile.imwrite(
            path, layouts[planes], photometric=photometric, extrasamples=extras, **options
        )
        assert check_image(path).size == (34, 21)
        rounding = 2 if extra == "assocalpha" else 0
        assert largest_difference(read_image(path), np.dstack(clean)) <= rounding, options


@pytest.mark.parametrize("white", [255, 65535])
def test_a_picture_in_wider_integers_is_read_at_its_own_depth_and_says_so(tmp_path, caplog, white):
    tifffile.imwrite(tmp_path / "a.tif", GREY[..., 0].astype(np.int32) * (white // 255))
    assert largest_difference(read_image(tmp_path / "a.tif"), np.dstack([GREY] * 3)) == 0
    assert f"{white:,} is read as white" in caplog.text


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (GREY.astype(np.int32) * 4, "white is unknown"),
        (GREY.astype(np.uint32) * 2**16, "white is unknown"),
        (GREY.astype(np.int16) - 200, "white is unknown"),
        (GREY.astype(np.float64), "not between 0 and 1"),
        (GREY * np.float64("nan"), "not between 0 and 1"),
        (GREY.astype(np.complex64), "complex"),
    ],
)
def test_values_that_are_no_brightness_are_refused(tmp_path, values, cause):
    tifffile.imwrite(tmp_path / "a.tif", values[..., 0])
    with pytest.raises(ConfigError, match=rf"a\.tif .*{cause}"):
        check_image(tmp_path / "a.tif")


def test_an_unusual_layout_keeps_its_rotation(tmp_path):
    planes = np.moveaxis(stored(np.rot90(RGB), "u2"), 2, 0)
    options = {"photometric": "rgb", "planarconfig": "separate"}
    tifffile.imwrite(tmp_path / "a.tif", planes, extratags=[(274, "H", 1, 6)], **options)
    assert largest_difference(read_image(tmp_path / "a.tif"), RGB) == 0


def test_lzw_needs_no_further_package(tmp_path):
    for pixels, clean in ((RGB, RGB), (stored(GREY[..., 0], "u2"), np.dstack([GREY] * 3))):
        Image.fromarray(pixels).save(tmp_path / "a.tif", compression="tiff_lzw")
        assert largest_difference(read_image(tmp_path / "a.tif"), clean) == 0


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", ["u1", "u4"])
@pytest.mark.parametrize("compression", [None, "zlib"])
def test_a_damaged_file_is_read_or_named(tmp_path, dtype, compression):
    path, random = tmp_path / "a.tif", np.random.default_rng(0)
    tifffile.imwrite(path, stored(RGB, dtype), compression=compression)
    content = path.read_bytes()
    for kept in (2, 5, 8, 40, 150, len(content) // 2):
        path.write_bytes(content[:kept])
        with pytest.raises(ConfigError, match=r"cannot read .*a\.tif"):
            check_image(path)
    for _ in range(100):
        spoilt = bytearray(content)
        spoilt[random.integers(200)] = random.integers(256)
        path.write_bytes(spoilt)
        try:
            assert read_image(path).mode in ("RGB", "RGBA")
        except ConfigError as error:
            assert "a.tif" in str(error)
