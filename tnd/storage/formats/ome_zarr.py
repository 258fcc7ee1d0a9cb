"""OME-Zarr images, whose metadata names the axes and gives each pixel's position."""

from typing import Any

import numpy as np
import xarray as xr
import zarr

from tnd.errors import InputError
from tnd.storage.arrays.labelled import labelled
from tnd.storage.arrays.zarr_array import ZarrArray
from tnd.storage.formats.zarr_keys import with_true_separator


def open_ome_image(root: zarr.Group, wanted: str, location: object, path: str | None) -> xr.DataArray | None:
    """The image at `wanted` in full resolution, or the level of one that it names."""
    names = wanted.split("/") if wanted else []
    for depth in range(len(names), -1, -1):
        group = root.get("/".join(names[:depth])) if depth else root
        if not isinstance(group, zarr.Group):
            continue
        try:
            group = group if wanted else _only_image(group)
            attrs: Any = group.attrs.get("ome", group.attrs)
            if not attrs.get("multiscales"):
                continue
            levels = attrs["multiscales"][0]["datasets"]  # from full resolution down
            name = "/".join(names[depth:]) or levels[0]["path"]
            if level := next((level for level in levels if level["path"] == name), None):
                array = zarr.open_array(group.store_path / name, mode="r")
                dims, raw = _labels(attrs, level, array.shape)
                version = str(attrs["multiscales"][0].get("version"))
                array = with_true_separator(array, "/" if version in ("0.2", "0.3") else ".")
                return labelled(ZarrArray(array, path), dims, "image", raw=raw)
        except (LookupError, TypeError, ValueError, AttributeError, OSError) as error:
            problem = f"the OME-Zarr metadata of {location} does not fit its arrays"
            raise InputError(f"{problem}: {error!r}") from error
    return None


def _labels(attrs: Any, level: dict[str, Any], shape: tuple[int, ...]) -> tuple[list[str], xr.Dataset]:
    """The names of the axes, and each pixel's position along them or its channel's name."""
    multiscale = attrs["multiscales"][0]
    channels = [channel.get("label") for channel in attrs.get("omero", {}).get("channels", [])]
    listed = multiscale.get("axes", "tczyx"[-len(shape) :])  # early versions had no others
    axes = [{"name": axis} if isinstance(axis, str) else axis for axis in listed]
    # A level's own transformations come first, then those of the whole image.
    steps = [step for owner in (level, multiscale) for step in owner.get("coordinateTransformations") or ()]
    coordinates: dict[str, Any] = {}
    for mode, (axis, size) in enumerate(zip(axes, shape, strict=True)):
        name, positions = axis["name"], np.arange(size, dtype=float)
        if axis.get("type", "channel" if name == "c" else None) == "channel":
            if len(set(channels) - {None}) == len(channels) == size:
                coordinates[name] = (name, channels)
        elif steps:
            for step in steps:
                if step["type"] == "scale":
                    positions *= step["scale"][mode]
                elif step["type"] == "translation":
                    positions += step["translation"][mode]
            coordinates[name] = (name, positions, {"units": axis["unit"]} if "unit" in axis else {})
    return [axis["name"] for axis in axes], xr.Dataset(coordinates)


def _only_image(group: zarr.Group) -> zarr.Group:
    """bioformats2raw puts each image of a file in a numbered group, also where there is just one."""
    attrs: Any = group.attrs.get("ome", group.attrs)
    first = group.get("0") if "bioformats2raw.layout" in attrs and "1" not in group else None
    return first if isinstance(first, zarr.Group) else group
