"""Images as cameras and editors save them."""

from pathlib import Path

import imagecodecs
import numpy as np
import pytest
from PIL import Image

import tnd
from tests.support.embedding import QUICK

PIXELS = np.arange(72, dtype=np.uint8).reshape(4, 6, 3) * 3


def assert_reads_as(file, pixels):
    np.testing.assert_allclose(tnd.open_tensor(file), pixels / 255, atol=1e-6)


def test_an_image_is_upright():
    turned = Image.Exif()
    turned[0x0112] = 6  # the orientation of a camera held upright
    Image.fromarray(PIXELS).save("turned.png", exif=turned)
    assert_reads_as("turned.png", np.rot90(PIXELS, -1))


def test_a_palette_gives_its_colours():
    # The palette is set here, since Pillow's own choice of colours is only approximate.
    image = Image.fromarray(np.arange(24, dtype=np.uint8).reshape(4, 6))
    image.putpalette(PIXELS.tobytes())
    image.save("palette.gif")
    assert_reads_as("palette.gif", PIXELS)


def test_sixteen_bits_are_scaled_like_eight():
    Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257).save("deep.png")
    assert_reads_as("deep.png", PIXELS[..., 0])


@pytest.mark.parametrize("channels", [2, 3, 4])
def test_colours_keep_their_sixteen_bits(channels):
    pixels = np.random.default_rng(0).integers(1, 2**16, (4, 6, channels), np.uint16)
    pixels[0, 0] = 0
    Path("deep.png").write_bytes(imagecodecs.png_encode(pixels))
    expected = (pixels[..., 0] if channels == 2 else pixels[..., :3]) / 65535
    expected[0, 0] = 0 if channels == 3 else np.nan
    np.testing.assert_allclose(tnd.open_tensor("deep.png"), expected, rtol=1e-6)


def test_a_ppm_is_not_cut_to_eight_bits():
    Path("x.ppm").write_bytes(b"P6 6 4 255 " + PIXELS.tobytes())
    assert_reads_as("x.ppm", PIXELS)
    Path("x.ppm").write_bytes(b"P6 6 4 65535 " + PIXELS.astype(">u2").tobytes())
    with pytest.raises(tnd.InputError, match="over 8 bits"):
        tnd.open_tensor("x.ppm")


def test_a_transparent_pixel_is_missing():
    Image.fromarray(np.dstack([PIXELS, PIXELS[..., 0]])).save("holed.png")
    assert_reads_as("holed.png", np.where(PIXELS[..., :1] > 0, PIXELS, np.nan))
    model = tnd.fit_embedding("holed.png", **QUICK | {"epochs": 1})
    assert (model.channel, model.info.details["cells"] + model.info.details["held_out_cells"]) == ("rgb", 23)


def test_a_damaged_image_is_refused(refused):
    Image.fromarray(PIXELS).save("whole.png")
    Path("cut.png").write_bytes(Path("whole.png").read_bytes()[:50])
    assert "cut.png as an image" in refused("embed", "cut.png", "-o", "m.zarr")
