"""Photographs and other pictures as tensors."""

from typing import Any

import numpy as np
import xarray as xr

from tnd.errors import InputError, as_input_error, library
from tnd.kernels.boxes import Box
from tnd.storage.arrays.labelled import labelled, require_no_variable
from tnd.storage.arrays.readable import Readable
from tnd.storage.files.locations import Location


class _Pixels(Readable):
    def __init__(self, values: np.ndarray, path: str) -> None:
        self._values, self.path = values, path
        self.shape, self.dtype, self.units = values.shape, values.dtype, ((1, *values.shape[1:]),)

    def read(self, box: Box) -> np.ndarray:
        return self._values[box].copy()


def _decode(path: Location) -> np.ndarray:
    from PIL import Image

    errors = (OSError, SyntaxError, ValueError, RuntimeError, EOFError, Image.DecompressionBombError)
    with as_input_error(f"cannot read {path} as an image", *errors), path.open("rb") as file:
        stored = Image.open(file)
        if getattr(stored, "is_animated", False) and stored.format != "MPO":  # a camera's own previews
            raise InputError(f"{path} is an animation; save one frame of it")
        values = _channels(path, stored)
    if values.shape[-1] in (2, 4):
        values[values[..., -1] == 0] = np.nan
    return values[..., 0] if values.shape[-1] < 3 else values[..., :3]


def _channels(path: Location, stored: Any) -> np.ndarray:
    """Upright and from 0 to 1: grey or three colours, and perhaps opacity. Pillow cuts colours to 8 bits."""
    from PIL import Image, ImageOps

    def upright(image: Any) -> Any:
        image.info = stored.info
        return ImageOps.exif_transpose(image)

    layout: Any = stored.tile[0][3] if stored.tile else None
    if stored.format == "PPM" and stored.mode == "RGB" and isinstance(layout[-1], int) and layout[-1] > 255:
        raise InputError(f"{path} is a colour PPM of over 8 bits; convert it to PNG or TIFF")
    is_deep = stored.format == "PNG" and ";16" in str(layout)
    stored.load()
    if is_deep and (not stored.mode.startswith("I") or "transparency" in stored.info):
        deep = library("imagecodecs", f"{path} is a PNG of 16 bits, and").png_decode(path.read_bytes())
        bands = [upright(Image.fromarray(band)) for band in np.moveaxis(np.atleast_3d(deep), -1, 0)]
        return np.dstack(bands).astype(np.float32) / 65535
    image = upright(stored)
    if image.mode.startswith("I"):
        return np.asarray(image, np.float32)[..., None] / 65535
    return np.asarray(image.convert("LA" if image.mode in ("1", "L", "LA") else "RGBA"), np.float32) / 255


def open_image(path: Location, variable: str | None) -> xr.DataArray:
    """Values from 0 to 1 along `row`, `column` and, in colour, `rgb`. A fully transparent pixel is NaN."""
    require_no_variable(variable, path, "image")
    values = _decode(path)
    x = labelled(_Pixels(values, str(path)), ("row", "column", "rgb")[: values.ndim])
    return x.assign_coords(rgb=["red", "green", "blue"]) if values.ndim == 3 else x
