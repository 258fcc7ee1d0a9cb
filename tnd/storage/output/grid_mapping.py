"""The attribute by which a CF variable names its map projection."""

from collections.abc import Mapping
from typing import Any


def with_grid_mapping(attrs: Mapping[Any, Any], coords: Mapping[Any, Any]) -> dict[Any, Any]:
    """The attributes, with a `grid_mapping` that names only what is among the coordinates."""
    # Such as "crs", or "crs: x y other: lat lon".
    named = str(attrs.get("grid_mapping", "")).replace(":", " ").split()
    if named and all(name in coords for name in named):
        return dict(attrs)
    # xarray and rioxarray move the attribute to the encoding when they make its variable a coordinate.
    found = [name for name, coord in coords.items() if coord.attrs.keys() & {"grid_mapping_name", "crs_wkt"}]
    others = {key: value for key, value in attrs.items() if key != "grid_mapping"}
    return others | ({"grid_mapping": found[0]} if len(found) == 1 else {})
