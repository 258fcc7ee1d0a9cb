"""Photographs and other pictures as tensors."""

import numpy as np
import xarray as xr

from tnd.errors import InputError, as_input_error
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
    from PIL import Image, ImageOps

    errors = (OSError, SyntaxError, ValueError, Image.DecompressionBombError)
    with as_input_error(f"cannot read {path} as an image", *errors), path.open("rb") as file:
        stored = Image.open(file)
        if getattr(stored, "is_animated", False) and stored.format != "MPO":  # a camera's own previews
            raise InputError(f"{path} is an animation; save one frame of it")
        image = ImageOps.exif_transpose(stored)
    if image.mode.startswith("I"):
        return np.asarray(image, np.float32) / 65535
    is_grey = image.mode in ("1", "L", "LA")
    values = np.asarray(image.convert("LA" if is_grey else "RGBA"), np.float32) / 255
    values[values[..., -1] == 0] = np.nan
    return values[..., 0] if is_grey else values[..., :3]


def open_image(path: Location, variable: str | None) -> xr.DataArray:
    """Values from 0 to 1 along `row`, `column` and, in colour, `rgb`. A fully transparent pixel is NaN."""
    require_no_variable(variable, path, "image")
    values = _decode(path)
    x = labelled(_Pixels(values, str(path)), ("row", "column", "rgb")[: values.ndim])
    return x.assign_coords(rgb=["red", "green", "blue"]) if values.ndim == 3 else x
