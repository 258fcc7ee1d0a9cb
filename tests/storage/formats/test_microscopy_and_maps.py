"""GeoTIFF's missing cells, sets of OME-TIFF files, and OME-Zarr as older writers and web servers give it."""

import json
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import tifffile
import xarray as xr
import zarr

import tnd

VALUES = np.random.default_rng(0).integers(1, 999, (2, 2, 6, 5), np.uint16)


@pytest.mark.parametrize(
    ("dtype", "tag"), [("i2", "32767"), ("i2", "-9999.0"), ("f4", "-3.4e38"), ("f4", "nan"), ("f8", "-99,5")]
)
def test_gdal_nodata_is_the_tags_own_value(dtype, tag, caplog):
    tile = np.zeros((16, 16), dtype)
    tile[1] = float(tag.replace(",", "."))
    tags = [(42113, "s", 0, tag, True)]
    tifffile.imwrite("x.tif", iter([tile, None]), shape=(16, 32), dtype=dtype, tile=(16, 16), extratags=tags)
    expected = np.zeros((16, 32))
    expected[1] = expected[:, 16:] = np.nan
    np.testing.assert_array_equal(tnd.open_tensor("x.tif"), expected)
    assert not caplog.records


def test_a_nodata_that_no_cell_can_hold_marks_nothing():
    tifffile.imwrite("x.tif", np.eye(3, dtype="u1"), extratags=[(42113, "s", 0, "-9999", True)])
    np.testing.assert_array_equal(tnd.open_tensor("x.tif"), np.eye(3))


def write_set(file_of, describing, settings=lambda name: {}):
    """Two recordings of two planes. `file_of` names each plane's file, and `describing` have the metadata."""
    files, images = {}, ""
    for run in range(2):
        planes = ""
        for t in range(2):
            held = files.setdefault(name := f"{file_of(run, t)}.ome.tif", [])
            planes += (
                f'<TiffData FirstT="{t}" IFD="{len(held)}"><UUID FileName="{name}">{name}</UUID></TiffData>'
            )
            held.append(VALUES[run, t])
        images += (
            f'<Image Name="run{run}"><Pixels DimensionOrder="XYCZT" Type="uint16" SizeX="5" SizeY="6" '
            f'SizeC="1" SizeZ="1" SizeT="2">{planes}</Pixels></Image>'
        )
    for name, held in files.items():
        inner = images if name[0] in describing else f'<BinaryOnly MetadataFile="{describing[0]}.ome.tif"/>'
        xml = f'<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="{name}">{inner}</OME>'
        tifffile.imwrite(name, np.array(held), description=xml, metadata=None, ome=False, **settings(name))


@pytest.mark.parametrize("describing", ["0", "2", "0123"])
@pytest.mark.parametrize(
    "file_of", [lambda run, t: 2 * run + t, lambda run, t: 2 * run], ids=["plane", "run"]
)
def test_a_folder_of_several_series(tmp_path, file_of, describing):
    write_set(file_of, describing)
    for run in range(2):
        np.testing.assert_array_equal(tnd.open_tensor(tmp_path, f"run{run}").values, VALUES[run], strict=True)
    with pytest.raises(tnd.InputError, match=r"several variables \(run0, run1\)"):
        tnd.open_tensor(tmp_path)


def test_the_files_of_a_set_may_differ_in_their_strips(tmp_path):
    write_set(
        lambda run, t: 2 * run + t,
        "0",
        lambda name: {"compression": "zlib", "rowsperstrip": 1 + int(name[0])},
    )
    np.testing.assert_array_equal(tnd.open_tensor(tmp_path, "run1"), VALUES[1])


def write_ome_zarr(values, version, separator):
    image = {"multiscales": [{"version": version, "datasets": [{"path": "0"}]}]}
    group = zarr.open_group("x.zarr", mode="w", zarr_format=2, attributes=image)
    group.create_array(
        "0", data=values, chunks=(1, 1, 3, 5), chunk_key_encoding={"name": "v2", "separator": separator}
    )
    metadata = json.loads((file := Path("x.zarr/0/.zarray")).read_text())
    del metadata["dimension_separator"]
    file.write_text(json.dumps(metadata))


class Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


@pytest.fixture
def web(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(("version", "separator"), [("0.1", "."), ("0.2", "/"), ("0.3", "."), ("0.4", "/")])
def test_chunks_that_are_nested_without_saying_so(web, version, separator):
    write_ome_zarr(VALUES, version, separator)
    for path in ("x.zarr", f"{web}/x.zarr", f"{web}/x.zarr/0"):
        np.testing.assert_array_equal(tnd.open_tensor(path), VALUES)
    dark_corner = VALUES * np.uint16([0, 1])[:, None, None]
    write_ome_zarr(dark_corner, version, separator)
    np.testing.assert_array_equal(tnd.open_tensor("x.zarr"), dark_corner)


@pytest.mark.parametrize("kind", [2, 3])
def test_a_group_on_a_web_server_without_consolidated_metadata(web, kind):
    x = xr.DataArray(VALUES[0, 0], {"y": np.arange(6) / 2, "depth": ("x", np.arange(5))}, ("y", "x"), "v")
    x.to_zarr("x.zarr", consolidated=False, zarr_format=kind)
    xr.testing.assert_identical(tnd.open_tensor(f"{web}/x.zarr", "v").compute(), x)
    with pytest.raises(tnd.InputError, match="name a variable"):
        tnd.open_tensor(f"{web}/x.zarr")
