"""Many files as one tensor, from Python, the command line and pipelines."""

import os
import tempfile
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

import tnd
from tnd.api.catalog import OPERATIONS

FIELD = xr.DataArray(
    np.arange(12 * 4 * 5, dtype=np.float32).reshape(12, 4, 5),
    {"time": xr.date_range("2000-01-01", periods=12), "lat": [30.1, 20.1, 10.1, 0.1], "lon": np.arange(5)},
    ("time", "lat", "lon"),
    "t2m",
    {"units": "K"},
)


def archive(folder, *parts):
    folder.mkdir(exist_ok=True)
    for number, part in enumerate(parts or (FIELD[:5], FIELD[5:6], FIELD[6:])):
        part.to_netcdf(folder / f"part{number}.nc")
    return folder


@pytest.mark.parametrize("given_as", ["pattern", "folder", "list", "deep"])
def test_files_join_in_the_order_of_their_times(tmp_path, given_as):
    folder = archive(tmp_path / "run[1]", FIELD[6:], FIELD[:5], FIELD[5:6])
    (folder / "README.txt").write_text("notes")
    (folder / "._part0.nc").write_text("left by macOS")
    paths = {"pattern": folder / "*.nc", "list": sorted(folder.glob("p*")), "deep": tmp_path / "**/p*.nc"}
    path = paths.get(given_as, folder)
    xr.testing.assert_identical(tnd.open_tensor(path).compute(), FIELD)
    xr.testing.assert_identical(tnd.ingest(path, tmp_path / "x.zarr").compute(), FIELD)


@given(data=st.data(), dim=st.sampled_from(FIELD.dims), index=basic_indices(FIELD.shape))
def test_any_cuts_along_any_dim_in_any_order(data, dim, index):
    size = FIELD.sizes[dim]
    cuts = [0, *sorted(data.draw(st.sets(st.integers(1, size - 1), min_size=1, max_size=2))), size]
    parts = data.draw(st.permutations([FIELD.isel({dim: slice(*ends)}) for ends in pairwise(cuts)]))
    with tempfile.TemporaryDirectory() as folder:
        x = tnd.open_tensor(archive(Path(folder), *parts))
        np.testing.assert_array_equal(x.data[index].compute(), FIELD.values[index], strict=True)
        assert x.coords.equals(FIELD.coords)


def test_each_file_decodes_by_its_own_packing_and_time_units(tmp_path):
    expected = FIELD.where(FIELD % 50 != 7)
    packings = [
        {"dtype": "i2", "scale_factor": 0.5, "add_offset": 100.0, "_FillValue": -9999},
        {"dtype": "i2", "scale_factor": 0.25, "add_offset": -3.0, "_FillValue": 32767},
        {"_FillValue": 1e20, "zlib": True},
    ]
    for n, units in enumerate(
        ["days since 2000-01-01", "hours since 2000-01-05", "seconds since 1970-01-01"]
    ):
        encoding = {"t2m": packings[n], "time": {"units": units}, "lat": {"dtype": "f4" if n else "f8"}}
        expected[4 * n : 4 * n + 4].to_netcdf(tmp_path / f"{n}.nc", encoding=encoding)
    xr.testing.assert_equal(tnd.open_tensor(tmp_path / "*.nc").compute(), expected)


@pytest.mark.parametrize("calendar", ["standard", "360_day"])
def test_maps_with_one_time_each_are_stacked(tmp_path, calendar):
    field = FIELD[:3].assign_coords(time=xr.date_range("2000-02-28", periods=3, calendar=calendar))
    xr.testing.assert_identical(tnd.open_tensor(archive(tmp_path, *field[::-1])).compute(), field)


def test_members_of_an_ensemble_make_a_new_dim(tmp_path):
    x = tnd.open_tensor(archive(tmp_path, FIELD, FIELD + 1), concat_dim="member")
    assert (x.dims, list(x.member)) == (("member", *FIELD.dims), ["part0.nc", "part1.nc"])
    np.testing.assert_array_equal(x, [FIELD, FIELD + 1])


OTHER_CALENDAR = xr.date_range("2001-01-01", periods=6, calendar="noleap")


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (FIELD[5:], r"time overlaps: .*part0.nc runs to 2000-01-06, and .*part1.nc starts at 2000-01-06"),
        (FIELD[:6], "time overlaps"),
        (FIELD[6:, :3], r"the size of lat is 3 in .*part1.nc, but 4 in .*part0.nc"),
        (FIELD[6:].assign_coords(lat=[30.1, 20.1, 10.2, 0.1]), r"lat\[2\] is 10.2 in .*part1.nc, but 10.1"),
        (FIELD[6:, ::-1], r"lat\[0\] is 0.1 in .*part1.nc"),
        (FIELD[6:].drop_vars("lon"), "lon is absent in .*part1.nc"),
        (FIELD[6:].transpose("time", "lon", "lat"), "part1.nc has the dims"),
        (FIELD[6:].assign_attrs(units="degC"), "part1.nc has the units 'degC'"),
        (FIELD[6:].rename("sst"), "part1.nc has the variable 'sst'"),
        (FIELD[6:].assign_coords(time=OTHER_CALENDAR), "another type or calendar in .*part1.nc"),
    ],
)
def test_files_that_do_not_belong_together(tmp_path, second, message):
    with pytest.raises(tnd.InputError, match=message):
        tnd.open_tensor(archive(tmp_path, FIELD[:6], second))


def test_errors_name_the_file(tmp_path):
    archive(tmp_path, FIELD[:6], FIELD[6:].rename("sst"))
    for path, message in [
        (tmp_path, "part1.nc: unknown variable 't2m'"),
        (tmp_path / "*.cdf", "matches no file"),
        ([tmp_path / "part0.nc"] * 2, "part0.nc is given twice"),
        ([], "empty"),
    ]:
        with pytest.raises(tnd.InputError, match=message):
            tnd.open_tensor(path, "t2m")


@pytest.mark.parametrize("unlimited", [[], ["time"]])
@pytest.mark.parametrize("x", [FIELD, FIELD[:3, :3].drop_vars("time").astype("i2")], ids=["floats", "padded"])
def test_a_netcdf_3_download_that_broke_off(tmp_path, x, unlimited):
    x.to_netcdf(tmp_path / "x.nc", format="NETCDF3_CLASSIC", unlimited_dims=unlimited)
    np.testing.assert_array_equal(tnd.open_tensor(tmp_path / "x.nc"), x)
    os.truncate(tmp_path / "x.nc", (tmp_path / "x.nc").stat().st_size - 8)
    with pytest.raises(tnd.InputError, match="cut short"):
        tnd.open_tensor(tmp_path / "x.nc")


def test_commands_take_a_pattern_or_what_the_shell_made_of_it(tmp_path, cli, refused):
    folder = archive(tmp_path / "in")
    assert cli("info", folder / "*.nc")["files"] == 3
    assert cli("ingest", *folder.iterdir(), "-o", tmp_path / "x.zarr")["dims"] == dict(FIELD.sizes)
    cli("svd", folder, "--rank", 2, "-o", tmp_path / "m.zarr")
    assert cli("evaluate", tmp_path / "m.zarr", *folder.iterdir())["relative_error"] < 1e-5
    for output in ("part1.nc", "new.nc", "."):
        assert "overlaps the input" in refused(
            "ingest", folder / "*.nc", "-o", folder / output, "--overwrite"
        )
    cli("ingest", folder / "*.nc", "-o", folder / "x.zarr")


@pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
def test_no_option_for_opening_hides_one_of_an_operation(operation):
    names = [name for options in operation.option_sets for name in options.model_fields]
    assert len(set(names)) == len(names)


def test_no_output_replaces_one_of_many_stores(tmp_path):
    for name, part in {"a": FIELD[:6], "b": FIELD[6:]}.items():
        tnd.ingest(part, tmp_path / f"{name}.zarr")
    x = tnd.open_tensor(tmp_path / "*.zarr")
    xr.testing.assert_identical(x.compute(), FIELD)
    with pytest.raises(tnd.InputError, match="overlaps the input"):
        tnd.ingest(x + 1, tmp_path / "b.zarr", overwrite=True)


@pytest.mark.parametrize("path", ['"in/*.nc"', "in", '[in/part0.nc, "in/part[1-9].nc"]'])
def test_a_pipeline_runs_again_when_its_files_change(tmp_path, path):
    folder, file = archive(tmp_path / "in", FIELD[:4], FIELD[4:8]), tmp_path / "p.yaml"
    file.write_text(f"steps:\n  data: {{do: ingest, input: {path}, variable: t2m}}")
    assert [tnd.run(file).ran for _ in range(2)] == [["data"], []]
    FIELD[8:].to_netcdf(folder / "part2.nc")
    xr.testing.assert_identical(tnd.run(file)["data"].compute(), FIELD)
    (2 * FIELD[8:]).to_netcdf(folder / "part2.nc")
    assert tnd.run(file)["data"][-1, -1, -1] == 2 * FIELD[-1, -1, -1]


@pytest.mark.parametrize(
    ("path", "output", "message"),
    [
        ("in/*.cdf", "out", "matches no file"),
        ("in/*", "in/out", "lies in the input"),
        ("*/*.zarr", "out", "overlaps"),
    ],
)
def test_a_pipeline_checks_its_patterns_first(tmp_path, path, output, message):
    tnd.ingest(FIELD, archive(tmp_path / "in") / "x.zarr")
    (tmp_path / "p.yaml").write_text(f"output: {output}\nsteps:\n  data: {{do: ingest, input: '{path}'}}")
    with pytest.raises(tnd.InputError, match=message):
        tnd.run(tmp_path / "p.yaml")
    assert not (tmp_path / output / "data.zarr").exists()
