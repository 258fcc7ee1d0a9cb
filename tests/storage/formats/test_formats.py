"""HDF5, TIFF, .npz and OME-Zarr files, as their own libraries write them."""

import os
import pickle
import sys

import h5py
import hdf5plugin
import numpy as np
import pytest
import tifffile
import xarray as xr
import zarr
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

import tnd
from tnd.storage.arrays import file_arrays
from tnd.storage.files.urls import Url

VALUES = np.random.default_rng(0).integers(0, 60_000, (5, 3, 37, 45), np.uint16)
GREY = {"photometric": "minisblack"}


def hdf5(**settings):
    def write(path, values):
        with h5py.File(path, "w") as file:
            file.create_dataset("entry/data", data=values, **settings)

    return "h5", write


def tiff(**settings):
    return "tif", lambda path, values: tifffile.imwrite(path, values, **settings)


def appended(path, values):
    for volume in values:
        tifffile.imwrite(path, volume, append=True, **GREY)


WRITERS = {
    "hdf5": hdf5(),
    "hdf5 gzip": hdf5(chunks=(2, 2, 16, 16), compression="gzip"),
    "hdf5 chunks": hdf5(chunks=(2, 2, 16, 16), dtype=">u2"),
    "hdf5 shuffled": hdf5(chunks=(2, 2, 16, 16), compression="gzip", shuffle=True),
    "hdf5 checksum": hdf5(chunks=(2, 2, 16, 16), fletcher32=True),
    "hdf5 plugin": hdf5(**hdf5plugin.Zstd()),
    "hdf5 big-endian": hdf5(dtype=">u2"),
    "npz": ("npz", lambda path, values: np.savez(path, note="a", x=values)),
    "npz fortran": ("npz", lambda path, values: np.savez(path, np.asfortranarray(values))),
    "npz compressed": ("npz", np.savez_compressed),
    "tiff": tiff(**GREY),
    "tiff big-endian": tiff(byteorder=">", bigtiff=True, **GREY),
    "tiff strips": tiff(compression="lzw", predictor=True, rowsperstrip=8, **GREY),
    "tiff tiles": tiff(compression="zlib", tile=(16, 32), byteorder=">", **GREY),
    "tiff raw tiles": tiff(tile=(16, 16), **GREY),
    "tiff volume": tiff(tile=(2, 16, 16), volumetric=True, compression="zstd", **GREY),
    "tiff planar": tiff(photometric="rgb", planarconfig="separate", compression="zlib", rowsperstrip=10),
    "tiff samples": tiff(planarconfig="contig", compression="zlib", rowsperstrip=2, **GREY),
    "tiff imagej": tiff(imagej=True, truncate=True),
    "tiff ome": tiff(ome=True, compression="zlib", **GREY),
    "tiff appended": ("tif", appended),
}


@pytest.fixture(scope="module", params=WRITERS)
def any_file(request, tmp_path_factory):
    suffix, write = WRITERS[request.param]
    write(path := tmp_path_factory.mktemp("format") / f"x.{suffix}", VALUES)
    return path, pickle.loads(pickle.dumps(tnd.open_tensor(path)))


@given(index=basic_indices(VALUES.shape) | st.just(...))
def test_any_selection_of_any_format(any_file, index):
    np.testing.assert_array_equal(any_file[1].data[index].compute(), VALUES[index], strict=True)


def test_at_a_url(any_file, monkeypatch):
    import fsspec

    fsspec.filesystem("memory").pipe_file(
        url := f"memory://formats/{any_file[0].name}", any_file[0].read_bytes()
    )
    starts, read = [], Url.read_bytes
    monkeypatch.setattr(Url, "read_bytes", lambda url, *ends: starts.append(ends[0]) or read(url, *ends))
    x = tnd.open_tensor(url)
    assert starts == [0]  # however often its header is looked at
    np.testing.assert_array_equal(x, VALUES)


@pytest.mark.parametrize("writer", WRITERS)
def test_a_file_that_is_cut_short_is_refused(tmp_path, writer):
    suffix, write = WRITERS[writer]
    write(path := tmp_path / f"x.{suffix}", VALUES)
    os.truncate(path, path.stat().st_size * 7 // 10)
    with pytest.raises(tnd.InputError, match=f"x.{suffix}"):
        tnd.open_tensor(path)


@pytest.mark.parametrize(("writer", "module"), [("hdf5", "h5py"), ("tiff", "tifffile")])
def test_a_missing_library_names_its_install_command(tmp_path, monkeypatch, writer, module):
    suffix, write = WRITERS[writer]
    write(tmp_path / f"x.{suffix}", VALUES)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(tnd.InputError, match=f"pip install .*{module}"):
        tnd.open_tensor(tmp_path / f"x.{suffix}")


def test_hdf5_scales_packing_and_unwritten_chunks(tmp_path, cli):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        data = file.create_dataset("scan/counts", (4, 2), "i2", chunks=(2, 2), fillvalue=-9999)
        data[:2] = [[0, 1], [2, 3]]
        data.attrs.update(scale_factor=[0.5], units=np.bytes_("mV"))
        file["dark"] = np.zeros((2, 2))
        for axis, (name, labels) in zip(
            data.dims, {"nm": [4, 5, 6, 7], "arm": ["a", "b"]}.items(), strict=True
        ):
            file[name] = labels
            file[name].make_scale()
            axis.attach_scale(file[name])
    expected = [[0, 0.5], [1, 1.5], [np.nan] * 2, [np.nan] * 2]
    xr.testing.assert_identical(
        tnd.open_tensor(tmp_path / "x.h5", "/scan/counts").compute(),
        xr.DataArray(expected, {"nm": [4, 5, 6, 7], "arm": ["a", "b"]}, name="counts", attrs={"units": "mV"}),
    )
    assert cli("info", tmp_path / "x.h5", "--variable", "scan/counts")["absent_chunks"] == 1
    with pytest.raises(tnd.InputError, match=r"several variables \(dark, scan/counts\)"):
        tnd.open_tensor(tmp_path / "x.h5")


def test_a_virtual_dataset_that_lost_a_source_is_refused(tmp_path):
    hdf5()[1](tmp_path / "raw.h5", VALUES)
    layout = h5py.VirtualLayout(VALUES.shape, VALUES.dtype)
    layout[:] = h5py.VirtualSource("raw.h5", "entry/data", VALUES.shape)
    with h5py.File(tmp_path / "master.h5", "w") as file:
        file.create_virtual_dataset("data", layout)
    np.testing.assert_array_equal(tnd.open_tensor(tmp_path / "master.h5"), VALUES)
    (tmp_path / "raw.h5").unlink()
    with pytest.raises(tnd.InputError, match=r"raw\.h5, which does not exist"):
        tnd.open_tensor(tmp_path / "master.h5")


def test_frames_stack_in_natural_order(tmp_path):
    frames = VALUES.reshape(15, 37, 45)
    for number, frame in enumerate(frames):
        tifffile.imwrite(tmp_path / f"frame{number}.TIF", frame)
    x = tnd.open_tensor(tmp_path)
    assert (x.dims, x.file[10]) == (("file", "y", "x"), "frame10.TIF")
    np.testing.assert_array_equal(x, frames)
    tifffile.imwrite(tmp_path / "frame7.TIF", frames[0, 1:])
    with pytest.raises(tnd.InputError, match=r"size of y is 36 in .*frame7"):
        tnd.open_tensor(tmp_path)


def test_a_recording_split_into_stacks_joins_along_its_pages(tmp_path):
    frames = VALUES.reshape(15, 37, 45)
    for number, part in enumerate([frames[:7], frames[7:14], frames[14:]]):
        tifffile.imwrite(tmp_path / f"{number}.tif", part, metadata=None, **GREY)
    np.testing.assert_array_equal(tnd.open_tensor(tmp_path, concat_dim="page"), frames)
    np.testing.assert_array_equal(tnd.open_tensor(tmp_path / "[01].tif"), frames[:14].reshape(2, 7, 37, 45))


def test_ome_tiff_names_its_axes_channels_and_images(tmp_path):
    described = {"axes": "TCYX", "PhysicalSizeX": 0.5, "Channel": {"Name": ["dapi", "gfp", "rfp"]}}
    with tifffile.TiffWriter(tmp_path / "x.ome.tif") as file:
        for name, values in {"left": VALUES, "right": VALUES // 2}.items():
            file.write(values, metadata={**described, "Name": name}, **GREY)
    x = tnd.open_tensor(tmp_path / "x.ome.tif", "right")
    assert (x.dims, x.x[4], x.x.units) == (tuple("tcyx"), 2, "µm")
    np.testing.assert_array_equal(x.sel(c="gfp"), VALUES[:, 1] // 2)
    (tmp_path / "y.ome.tif").write_bytes((tmp_path / "x.ome.tif").read_bytes())
    np.testing.assert_array_equal(tnd.open_tensor(tmp_path, "left", concat_dim="x"), np.tile(VALUES, 2))
    with pytest.raises(tnd.InputError, match=r"several variables \(left, right\)"):
        tnd.open_tensor(tmp_path / "x.ome.tif")


@pytest.mark.parametrize("compression", [None, "zlib"])
def test_an_ome_tiff_set_is_read_once(tmp_path, compression):
    planes = "".join(
        f'<TiffData FirstT="{t}" PlaneCount="1"><UUID FileName="{t}.ome.tif">urn:uuid:{t}</UUID></TiffData>'
        for t in range(5)
    )
    for t, plane in enumerate(VALUES[:, 0]):
        xml = (
            '<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" '
            f'UUID="urn:uuid:{t}"><Image ID="Image:0"><Pixels ID="Pixels:0" DimensionOrder="XYZCT" '
            'Type="uint16" SizeX="45" SizeY="37" SizeZ="1" SizeC="1" SizeT="5">'
            f'<Channel ID="Channel:0" SamplesPerPixel="1"/>{planes}</Pixels></Image></OME>'
        )
        tifffile.imwrite(
            tmp_path / f"{t}.ome.tif", plane, description=xml, metadata=None, compression=compression
        )
    np.testing.assert_array_equal(tnd.open_tensor(tmp_path), VALUES[:, 0], strict=True)
    (tmp_path / "3.ome.tif").unlink()
    with pytest.raises(tnd.InputError, match="lacks plane 3"):
        tnd.open_tensor(tmp_path)


def test_npz_coordinates_and_large_compressed_arrays(tmp_path, monkeypatch):
    monkeypatch.setattr(file_arrays, "LARGEST_WHOLE", 100)
    np.savez_compressed(tmp_path / "x.npz", data=VALUES[0], nm=[400, 500, 600])
    expected = xr.DataArray(VALUES[0], {"nm": [400, 500, 600]}, ("nm", "y", "x"), "data")
    xr.testing.assert_identical(
        tnd.open_tensor(tmp_path / "x.npz", dim_names=["nm", "y", "x"]).compute(), expected
    )
    with pytest.raises(tnd.InputError, match="dim_names needs 3 different names"):
        tnd.open_tensor(tmp_path / "x.npz", dim_names=["nm", "y"])


def test_a_pickle_in_npz_is_never_loaded(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    np.savez(tmp_path / "x.npz", data=VALUES[0, 0, :1], trap=np.array([Trap()]))
    assert tnd.open_tensor(tmp_path / "x.npz").shape == (1, 45)
    for options in ({"variable": "trap"}, {"dim_names": ["trap", "x"]}):
        with pytest.raises(tnd.InputError, match=r"x\.npz"):
            tnd.open_tensor(tmp_path / "x.npz", **options)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("kind", [2, 3])
@pytest.mark.parametrize("nested", [False, True])
def test_ome_zarr_scales_become_coordinates(tmp_path, kind, nested):
    def level(path, step):
        scale = {"type": "scale", "scale": [1, 1, 0.5 * step, 0.5 * step]}
        return {
            "path": path,
            "coordinateTransformations": [scale, {"type": "translation", "translation": [0, 0, 7, 0]}],
        }

    axes = [{"name": "t", "type": "time"}, {"name": "c", "type": "channel"}]
    multiscale = {
        "axes": axes + [{"name": name, "type": "space", "unit": "micrometer"} for name in "yx"],
        "datasets": [level("s0/image", 1), level("s1/image", 2)],
        "coordinateTransformations": [{"type": "scale", "scale": [30, 1, 1, 1]}],
    }
    image = {"multiscales": [multiscale], "omero": {"channels": [{"label": name} for name in "rgb"]}}
    root = zarr.open_group(
        tmp_path, mode="w", zarr_format=kind, attributes={"bioformats2raw.layout": 3} if nested else {}
    )
    group = root.create_group("0") if nested else root
    group.attrs.update(image if kind == 2 else {"ome": image})
    group.create_array("s0/image", data=VALUES)
    group.create_array("s1/image", data=VALUES[..., ::2, ::2].copy())
    x = tnd.open_tensor(tmp_path)
    coords = {"t": 30.0 * np.arange(5), "c": list("rgb"), "y": 7 + np.arange(37) / 2, "x": np.arange(45) / 2}
    xr.testing.assert_equal(x.compute(), xr.DataArray(VALUES, coords))
    assert x.y.units == "micrometer"
    xr.testing.assert_equal(tnd.open_tensor(tmp_path, "0/" * nested + "s1/image"), x[..., ::2, ::2])


def test_a_damaged_hdf5_chunk_is_an_error(tmp_path):
    WRITERS["hdf5 shuffled"][1](path := tmp_path / "x.h5", VALUES)
    with h5py.File(path) as file:
        start = file["entry/data"].id.get_chunk_info(3).byte_offset
    with path.open("r+b") as file:
        file.seek(start + 100)
        file.write(b"damage")
    with pytest.raises(tnd.InputError, match=r"x\.h5 has a damaged chunk"):
        tnd.open_tensor(path).compute()


def test_hdf5_chunks_that_moved_or_skipped_a_filter(tmp_path):
    WRITERS["hdf5 gzip"][1](path := tmp_path / "x.h5", VALUES // 1000)
    x = tnd.open_tensor(path)
    x.compute()
    with h5py.File(path, "r+") as file:
        file["entry/data"][...] = VALUES
    np.testing.assert_array_equal(x, VALUES)
    with h5py.File(path, "r+") as file:
        file["entry/data"].id.write_direct_chunk((0,) * 4, VALUES[:2, :2, :16, :16].tobytes(), filter_mask=1)
    np.testing.assert_array_equal(x, VALUES)


def test_matlab_files_start_with_a_header_of_their_own(tmp_path):
    with h5py.File(tmp_path / "x.mat", "w", userblock_size=512) as file:
        file.create_dataset("x", data=VALUES, chunks=(2, 2, 16, 16))
    np.testing.assert_array_equal(tnd.open_tensor(tmp_path / "x.mat"), VALUES)


@pytest.mark.parametrize("order", "CF")
def test_parts_of_a_large_npy_file(tmp_path, order):
    import fsspec

    values = np.random.default_rng(0).random((5, 300, 260))
    np.save(tmp_path / "x.npy", np.asarray(values, order=order))
    fsspec.filesystem("memory").pipe_file("memory://large/x.npy", (tmp_path / "x.npy").read_bytes())
    for place in (tmp_path / "x.npy", "memory://large/x.npy"):
        x = tnd.open_tensor(place)
        np.testing.assert_array_equal(x, values)
        np.testing.assert_array_equal(x[1:4, 7:290, 9:200], values[1:4, 7:290, 9:200])


def test_pictures_are_a_stack_only_where_there_is_no_other_data(tmp_path):
    from PIL import Image

    for number in range(2):
        Image.fromarray(np.full((3, 4), 51 * number, np.uint8)).save(tmp_path / f"{number}.png")
    np.testing.assert_allclose(tnd.open_tensor(tmp_path)[:, 0, 0], [0, 0.2])
    np.save(tmp_path / "x.npy", VALUES)
    np.testing.assert_array_equal(tnd.open_tensor(tmp_path), VALUES)
