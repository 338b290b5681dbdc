import struct
import zlib
from importlib.resources import files

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms

from safetrain.errors import ConfigError
from safetrain.recipes.super_resolution.data.images import check_image, list_images, read_image
from tests.recipes.super_resolution.samples import largest_difference, photo, save

RGB = photo(21, 34)
GREY = RGB[..., 1]
GREY_AS_RGB = np.dstack([GREY] * 3)
ALPHA = np.arange(21 * 34).reshape(21, 34).astype(np.uint8)
PALETTE = Image.fromarray(RGB).quantize(16)
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB"))

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize(
    ("name", "stored", "options", "clean"),
    [
        ("grey.png", GREY, {}, GREY_AS_RGB),
        ("bilevel.png", GREY > 99, {}, (GREY_AS_RGB > 99) * 255),
        ("palette.png", PALETTE, {}, PALETTE.convert("RGB")),
        ("palette.gif", PALETTE, {}, PALETTE.convert("RGB")),
        ("alpha.png", np.dstack([RGB, ALPHA]), {}, np.dstack([RGB, ALPHA])),
        ("grey alpha.png", np.dstack([GREY, ALPHA]), {}, np.dstack([GREY_AS_RGB, ALPHA])),
        ("16.png", GREY * np.uint16(257), {}, GREY_AS_RGB),
        ("16.tif", GREY * np.uint16(257), {}, GREY_AS_RGB),
        ("16.pgm", GREY * np.int32(257), {}, GREY_AS_RGB),
        ("float.tif", GREY / np.float32(255), {}, GREY_AS_RGB),
        ("cmyk.tif", Image.fromarray(RGB).convert("CMYK"), {}, RGB),
        ("Été 1.BMP", RGB, {}, RGB),
        ("lossless.webp", RGB, {"lossless": True}, RGB),
        ("srgb.png", RGB, {"icc_profile": SRGB.tobytes()}, RGB),
    ],
)
def test_a_picture_reads_like_the_clean_file(tmp_path, name, stored, options, clean):
    path = save(tmp_path / name, stored, **options)
    assert list_images(tmp_path) == [path]
    assert check_image(path).size == (34, 21)
    assert largest_difference(read_image(path), clean) == 0


def test_16_bit_colour_reads_like_the_clean_file(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", RGB * np.uint16(257), photometric="rgb")
    assert largest_difference(read_image(tmp_path / "a.tif"), RGB) == 0


def test_a_cmyk_jpeg_is_not_inverted(tmp_path):
    path = save(tmp_path / "a.jpg", Image.fromarray(RGB).convert("CMYK"), quality=100)
    assert largest_difference(read_image(path), RGB) <= 2


@pytest.mark.parametrize("stored", [PALETTE, Image.fromarray(GREY * np.uint16(257))])
def test_a_transparent_colour_becomes_alpha(tmp_path, stored):
    key = int(np.asarray(stored)[0, 0])
    picture = read_image(save(tmp_path / "a.png", stored, transparency=key))
    assert largest_difference(picture.getchannel("A"), (np.asarray(stored) != key) * 255) == 0


@pytest.mark.parametrize("suffix", [".png", ".tif", ".jpg"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_exif_rotation_is_applied(tmp_path, suffix, orientation, turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = save(tmp_path / f"a{suffix}", np.rot90(GREY, turns), exif=exif, quality=100)
    assert largest_difference(read_image(path), GREY_AS_RGB) <= (2 if suffix == ".jpg" else 0)


def test_a_colour_profile_is_converted_to_srgb_and_alpha_survives(tmp_path):
    with Image.open(files("skimage") / "data" / "rocket.jpg") as rocket:
        adobe_rgb = rocket.info["icc_profile"]
    (tmp_path / "adobe.icc").write_bytes(adobe_rgb)
    clean = 80 + RGB // 2
    stored = ImageCms.profileToProfile(Image.fromarray(clean), SRGB, str(tmp_path / "adobe.icc"))
    assert largest_difference(stored, clean) > 5
    path = save(tmp_path / "a.png", np.dstack([stored, ALPHA]), icc_profile=adobe_rgb)
    assert largest_difference(read_image(path), np.dstack([clean, ALPHA])) <= 1


@pytest.mark.parametrize(
    ("key", "message"), [("icc_profile", "an unusable colour profile"), ("exif", "damaged EXIF")]
)
def test_broken_metadata_is_reported_and_left_out(tmp_path, caplog, key, message):
    path = save(tmp_path / "a.png", RGB, **{key: b"not what it should be"})
    assert largest_difference(read_image(path), RGB) == 0
    assert f"a.png has {message}" in caplog.text


@pytest.mark.parametrize("suffix", [".gif", ".tif", ".png"])
def test_further_frames_are_not_left_out_in_silence(tmp_path, caplog, suffix):
    first, second = (Image.new("L", (4, 4), shade) for shade in (0, 255))
    first.save(tmp_path / f"one{suffix}")
    first.save(tmp_path / f"two{suffix}", save_all=True, append_images=[second])
    for name in ("one", "two"):
        check_image(tmp_path / f"{name}{suffix}")
    (warning,) = caplog.messages
    assert f"two{suffix} has several frames" in warning


def test_stray_files_are_passed_over_and_unreadable_formats_reported(tmp_path, caplog):
    picture = save(tmp_path / "x.png", RGB)
    for name in ("Thumbs.db", "._x.png", ".DS_Store", "notes.txt", "phone.HEIC", "a.RAF", "b.rw2"):
        (tmp_path / name).write_bytes(b"\0")
    (tmp_path / "folder.png").mkdir()
    assert list_images(tmp_path) == [picture]
    files, folders = caplog.messages
    assert "(a.RAF, b.rw2, phone.HEIC)" in files and "(folder.png)" in folders


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".bmp", ".webp", ".gif"])
@pytest.mark.parametrize("kept", [0, 0.7])
def test_a_truncated_picture_is_named_by_the_check(tmp_path, suffix, kept):
    path = save(tmp_path / f"bad{suffix}", photo(99, 99))
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(ConfigError, match=f"cannot read .*bad{suffix}"):
        check_image(path)


@pytest.mark.parametrize("side", [9_000, 12_000, 60_000])
def test_an_oversized_picture_is_refused_from_its_header(tmp_path, side):
    path = save(tmp_path / "huge.png", RGB)
    content = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    path.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(ConfigError, match=r"huge\.png has more than 80,000,000 pixels"):
        check_image(path)
