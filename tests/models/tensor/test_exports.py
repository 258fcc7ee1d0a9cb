import os
import shlex
import subprocess
import tracemalloc
from pathlib import Path

import dask
import dask.array as da
import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import tnd
from tests.support.processes import TND
from tests.support.results import SITES
from tnd.kernels.boxes import Aligned
from tnd.storage.tables import csv_folder

LABELS = {
    "zoned": pd.date_range("2020-03-01", periods=12, tz="Europe/Paris"),
    "noleap": xr.date_range("2020-03-01", periods=12, calendar="noleap", use_cftime=True),
    "durations": pd.to_timedelta(np.arange(12), "h"),
    "intervals": pd.interval_range(0, 12),
    "categories": pd.CategoricalIndex(list("abcdefghijkl")),
    "periods": pd.period_range("2020-01", periods=12, freq="M"),
}


def test_netcdf_holds_the_reconstruction(fit, x):
    x[:, 2, 3] = np.nan
    model = fit(x, center="time", scale="time")
    model.to_netcdf("r.nc")
    with xr.open_dataarray("r.nc") as written:
        xr.testing.assert_identical(written, model.reconstruct().compute())


def test_netcdf_is_written_in_bounded_memory():
    model = tnd.cp(tnd.generate(shape=(200, 150, 100), rank=2), 2)
    tnd.cp(np.ones((2, 2)), 1).to_netcdf("imports.nc")
    tracemalloc.start()
    with dask.config.set({"tnd.memory": "2MiB"}):
        model.to_netcdf("r.nc")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * 2**20 < Path("r.nc").stat().st_size / 5
    with xr.open_dataarray("r.nc") as written:
        np.testing.assert_allclose(written, model.reconstruct(), atol=1e-5)


def test_attributes_of_the_input_neither_mask_nor_break_netcdf(x):
    x.attrs |= {"valid_range": [0, 1], "checked": True, "history": {"by": None}, "levels": np.arange(2)}
    model = tnd.cp(x, 2)
    model.to_netcdf("r.nc", chunks={"time": 5})
    with netCDF4.Dataset("r.nc") as file:
        assert np.ma.count_masked(file["heat"][:]) == 0
        assert (file["heat"].checked, file["heat"].levels.tolist()) == ("true", [0, 1])
        assert file["heat"].chunking() == [5, 6, 8]
        np.testing.assert_allclose(file["heat"][:], model.reconstruct())


@pytest.mark.parametrize("kind", LABELS)
def test_any_labels_are_exported_and_drawn(kind, x):
    labels = LABELS[kind]
    model = tnd.cp(x.assign_coords(time=labels), 2)
    model.to_netcdf("r.nc")
    model.to_csv("factors")
    assert pd.read_csv("factors/factor_time.csv")["time"].tolist() == [str(label) for label in labels]
    with xr.open_dataarray("r.nc", decode_timedelta=True) as written:
        first = written.time.to_index()[0]
    expected = {"zoned": "2020-02-29 23:00:00", "periods": "2020-01-01 00:00:00"}
    assert str(first) == expected.get(kind, str(labels[0]))
    assert (np.diff(model.plot().axes[0].lines[0].get_xydata()[:, 0]) > 0).all()


def test_stacked_labels_become_columns_and_coordinates(x):
    model = tnd.svd(x.stack(place=("site", "depth")), 2, rows="time")
    model.to_csv("factors")
    model.to_netcdf("r.nc")
    assert set(pd.read_csv("factors/vh.csv")) == {"site", "depth", "height", "component_0", "component_1"}
    with xr.open_dataarray("r.nc") as written:
        assert written.depth.values.tolist() == 6 * x.depth.values.tolist()
    assert model.plot().axes


def test_netcdf_replaces_only_its_own_unchanged_file(x, cli, refused):
    x.to_netcdf("x.nc")
    cli("cp", "x.nc", "--rank", 2, "-o", "m.zarr")
    assert cli("reconstruct", "m.zarr", "-o", "r.nc")["dims"] == dict(x.sizes)
    assert "overwrite" in refused("reconstruct", "m.zarr", "-o", "r.nc")
    cli("reconstruct", "m.zarr", "-o", "r.nc", "--overwrite")
    assert "never replaced" in refused("reconstruct", "m.zarr", "-o", "x.nc", "--overwrite")
    cli("cp", "r.nc", "--rank", 1, "-o", "again.zarr")
    assert "overlaps the input" in refused("reconstruct", "again.zarr", "-o", "r.nc", "--overwrite")
    tnd.load_model("m.zarr").to_netcdf("added.nc")
    x.rename("mine").to_netcdf("added.nc", mode="a")
    assert "never replaced" in refused("reconstruct", "m.zarr", "-o", "added.nc", "--overwrite")


def test_what_netcdf_cannot_hold_leaves_nothing_behind(x):
    with pytest.raises(tnd.InputError, match="no complex numbers"):
        tnd.cp(x * 1j, 1).to_netcdf("r.nc")
    with pytest.raises(tnd.InputError, match=r"cannot write r\.nc as NetCDF"):
        tnd.cp(x.rename(depth="-depth"), 1).to_netcdf("r.nc")
    assert not list(Path().iterdir())


def test_csv_files_rebuild_a_centred_svd(x):
    model = tnd.svd(x, 3, rows="time", center=True)
    model.to_csv("out")
    scores, patterns = (pd.read_csv(f"out/{name}.csv").filter(like="component_") for name in ("scores", "vh"))
    rebuilt = scores.to_numpy() @ patterns.to_numpy().T + pd.read_csv("out/mean.csv")["mean"].to_numpy()
    np.testing.assert_allclose(rebuilt.reshape(x.shape), model.reconstruct())
    assert pd.to_datetime(pd.read_csv("out/u.csv")["time"]).tolist() == x.indexes["time"].tolist()
    assert pd.read_csv("out/vh.csv")["depth"].tolist() == 6 * x.depth.values.tolist()
    assert pd.read_csv("out/vh.csv")["height"].tolist() == np.repeat(x.height.values, 8).tolist()


def test_a_climatology_and_a_mask_are_exported_with_their_labels(x):
    x[:, 2, 3] = np.nan
    tnd.svd(x, 2, rows="time", center="time.season").to_csv("out")
    mean = pd.read_csv("out/mean.csv").query("site == '007' and depth == 1").set_index("season")["mean"]
    expected = x.groupby("time.season").mean().sel(site="007", depth=1).to_series()
    np.testing.assert_allclose(mean[expected.index], expected)
    assert np.flatnonzero(pd.read_csv("out/vh.csv")["component_0"].isna()).tolist() == [2 * 8 + 3]


def test_cores_have_a_row_for_each_cell(x):
    for model, name, core in [
        (tucker := tnd.tucker(x, rank=(3, 2, 4)), "core", tucker.core),
        (train := tnd.tt(x.transpose("site", "depth", "time"), 3), "core_depth", train.cores[1]),
    ]:
        model.to_csv(name)
        table = pd.read_csv(f"{name}/{name}.csv", float_precision="round_trip")
        np.testing.assert_array_equal(table.set_index(list(core.dims))[name].to_xarray(), core)


def test_no_label_is_a_formula_in_a_spreadsheet(x):
    tnd.cp(x.rename(site="+site") * 1j, 1).to_csv("out")
    table = pd.read_csv("out/factor_+site.csv", dtype=str)
    assert list(table) == ["'+site", "height", "component_0_real", "component_0_imag"]
    assert table["'+site"].tolist() == [f"'{site}" if site[0] in "=@" else site for site in SITES]


def test_a_lazy_factor_is_streamed_and_each_chunk_computed_once(monkeypatch):
    monkeypatch.setattr(csv_folder, "_PART_CELLS", 64)
    model, computed = tnd.cp(tnd.generate(shape=(500, 4, 3), rank=2), 2), []
    values = np.array(model.parts[1].array)
    values[7] = np.nan

    def noted(block):
        computed.append(len(block))
        return block

    model.parts[1] = Aligned(da.from_array(values, (200, 2)).map_blocks(noted, meta=values[:0]), (0,))
    model.to_csv("out")
    table = pd.read_csv("out/factor_dim_0.csv")
    assert sorted(computed) == [100, 200, 200]
    assert table.pop("dim_0").tolist() == list(range(500))
    np.testing.assert_array_equal(table.astype(values.dtype), values)


def test_a_folder_that_was_edited_or_added_to_is_kept(x, cli, refused):
    tnd.cp(x, 2).save("m.zarr")
    files = cli("export", "m.zarr", "-o", "out")["files"]
    assert sorted(files) == sorted(file.name for file in Path("out").glob("*.csv"))
    assert "overwrite" in refused("export", "m.zarr", "-o", "out")
    cli("export", "m.zarr", "-o", "out", "--overwrite")
    Path("out/notes.txt").write_text("mine")
    assert "never replaced" in refused("export", "m.zarr", "-o", "out", "--overwrite")
    Path("out/notes.txt").replace("out/weights.csv")
    assert "never replaced" in refused("export", "m.zarr", "-o", "out", "--overwrite")


def test_exports_are_pipeline_steps(x):
    x.to_netcdf("x.nc")
    Path("p.yaml").write_text(
        "steps:\n"
        "  fit: {do: cp, input: x.nc, rank: 2}\n"
        "  smooth: {do: reconstruct, model: fit, format: netcdf}\n"
        "  tables: {do: export, model: fit}\n"
    )
    results = tnd.run("p.yaml")
    with xr.open_dataarray("runs/p/smooth.nc") as written:
        xr.testing.assert_allclose(written, results["fit"].reconstruct())
    np.testing.assert_allclose(
        pd.read_csv("runs/p/tables.factors/weights.csv").weights, results["fit"].weights
    )
    assert tnd.run("p.yaml").ran == []
    assert len(tnd.run("p.yaml", set={"fit.rank": 1}).ran) == 3


NAMES = ["Zürich", "東京", "c"]
GAPPED = {
    "bytes": (np.array([name.encode() for name in NAMES]), NAMES),
    "bytes as objects": (np.array([b"\xfc", None, "東京".encode()], object), ["ü", "", "東京"]),
    "none": (np.array(["a", None, "c"], object), ["a", "", "c"]),
    "nan": (pd.Index(["a", np.nan, "c"]), ["a", "", "c"]),
    "text with NA": (pd.array(["a", None, "c"], "string"), ["a", "", "c"]),
    "objects with NA": (np.array(["a", pd.NA, pd.NaT], object), ["a", "", ""]),
    "truths with NA": (pd.array([True, None, False]), ["True", "", "False"]),
    "ids with NA": (pd.array([2**60 + 1, None, 3]), [str(2**60 + 1), "", "3"]),
    "categories": (pd.Categorical(["a", None, "c"]), ["a", "", "c"]),
    "intervals": (pd.cut([1, 9, 2], [0.0, 1, 2]), ["(0.0, 1.0]", "", "(1.0, 2.0]"]),
}


@pytest.mark.parametrize("kind", GAPPED)
def test_labels_that_are_missing_or_bytes_survive(kind):
    labels, texts = GAPPED[kind]
    x = xr.DataArray(np.arange(12.0).reshape(3, 4), {"site": labels}, ("site", "t"))
    tnd.svd(x, 2).save("m.zarr")
    model = tnd.load_model("m.zarr")
    assert repr(model.u.indexes["site"].tolist()) == repr(x.indexes["site"].tolist())
    assert model.relative_error(x) < 1e-9
    model.to_netcdf("r.nc")
    with netCDF4.Dataset("r.nc") as file:
        assert file["site"][:].tolist() == texts
    model.to_csv("out")
    if kind != "truths with NA":  # those are spelled as Arrow does
        assert pd.read_csv("out/u.csv", dtype=str, keep_default_na=False)["site"].tolist() == texts


@pytest.mark.parametrize("opened", ["path", "xarray", "xarray without the projection"])
@pytest.mark.parametrize("crs", [np.int32(0), np.bytes_(b"")])
def test_a_reconstruction_is_a_whole_cf_file_that_says_it_is_lossy(x, cli, opened, crs):
    projection = {"grid_mapping_name": "polar_stereographic", "standard_parallel": 70.0}
    x.assign_attrs(grid_mapping="crs").to_dataset().assign(crs=((), crs, projection)).to_netcdf("x.nc")
    source = xr.load_dataset("x.nc", decode_coords="all" if opened == "xarray" else True)["heat"]
    (model := tnd.svd("x.nc" if opened == "path" else source, 2)).save("m.zarr")
    for name in ("r.nc", "r.zarr"):
        cli("reconstruct", "m.zarr", "-o", name)
        written = xr.load_dataset(name, engine="zarr" if name == "r.zarr" else None)
        assert written.history.startswith("Lossy")
        assert written.history.endswith(f"{model.info.relative_error:.3g}")
        if "without" in opened:
            assert "grid_mapping" not in written["heat"].attrs
        else:
            assert written[written["heat"].grid_mapping].attrs == projection


def test_a_disk_that_takes_no_more_is_named_and_is_no_bad_input():
    model = tnd.svd(np.eye(200), 2)
    model.save("m.zarr")
    limited = f"ulimit -f 40; {shlex.join(TND)} reconstruct m.zarr -o r.nc --quiet"
    env = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1"}
    done = subprocess.run(limited, shell=True, capture_output=True, text=True, env=env)
    assert done.returncode == 1
    assert done.stderr.endswith("cannot write r.nc as NetCDF: File too large\n")
    assert [path.name for path in Path().iterdir()] == ["m.zarr"]
