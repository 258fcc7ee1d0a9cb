"""Images as cameras and editors save them."""

from pathlib import Path

import numpy as np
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


def test_a_transparent_pixel_is_missing():
    Image.fromarray(np.dstack([PIXELS, PIXELS[..., 0]])).save("holed.png")
    assert_reads_as("holed.png", np.where(PIXELS[..., :1] > 0, PIXELS, np.nan))
    model = tnd.fit_embedding("holed.png", **QUICK | {"epochs": 1})
    assert (model.channel, model.info.details["cells"] + model.info.details["held_out_cells"]) == ("rgb", 23)


def test_a_damaged_image_is_refused(refused):
    Image.fromarray(PIXELS).save("whole.png")
    Path("cut.png").write_bytes(Path("whole.png").read_bytes()[:50])
    assert "cut.png as an image" in refused("embed", "cut.png", "-o", "m.zarr")
