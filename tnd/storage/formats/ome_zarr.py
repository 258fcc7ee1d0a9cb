"""What an OME-Zarr image says about its arrays."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import xarray as xr
import zarr


@dataclass(frozen=True)
class OmeImage:
    multiscale: dict[str, Any]
    channels: list[str | None]

    @classmethod
    def of(cls, group: zarr.Group) -> Self | None:
        attrs: Any = group.attrs.get("ome", group.attrs)
        if not attrs.get("multiscales"):
            return None
        channels = attrs.get("omero", {}).get("channels", [])
        return cls(attrs["multiscales"][0], [channel.get("label") for channel in channels])

    @property
    def levels(self) -> list[str]:
        """The paths of its arrays, from full resolution down."""
        return [level["path"] for level in self.multiscale["datasets"]]

    def labels(self, level: str, shape: tuple[int, ...]) -> tuple[list[str], xr.Dataset]:
        """The names of the axes, and each pixel's position along them or its channel's name."""
        listed = self.multiscale.get("axes", "tczyx"[-len(shape) :])  # early versions had no others
        axes = [{"name": axis} if isinstance(axis, str) else axis for axis in listed]
        # A level's own transformations come first, then those of the whole image.
        owners = (self.multiscale["datasets"][self.levels.index(level)], self.multiscale)
        steps = [step for owner in owners for step in owner.get("coordinateTransformations") or ()]
        coordinates: dict[str, Any] = {}
        for mode, (axis, size) in enumerate(zip(axes, shape, strict=True)):
            name, positions = axis["name"], np.arange(size, dtype=float)
            if axis.get("type", "channel" if name == "c" else None) == "channel":
                if len(set(self.channels) - {None}) == len(self.channels) == size:
                    coordinates[name] = (name, self.channels)
            elif steps:
                for step in steps:
                    if step["type"] == "scale":
                        positions *= step["scale"][mode]
                    elif step["type"] == "translation":
                        positions += step["translation"][mode]
                coordinates[name] = (name, positions, {"units": axis["unit"]} if "unit" in axis else {})
        return [axis["name"] for axis in axes], xr.Dataset(coordinates)


def only_image(group: zarr.Group) -> zarr.Group:
    """bioformats2raw puts each image of a file in a numbered group, also where there is just one."""
    attrs: Any = group.attrs.get("ome", group.attrs)
    first = group.get("0") if "bioformats2raw.layout" in attrs and "1" not in group else None
    return first if isinstance(first, zarr.Group) else group
