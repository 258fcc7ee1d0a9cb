import csv
import json

import numpy as np
import pytest
import xarray as xr

import tnd
from tests.support.processes import assert_same_fit

FIT = {"do": "cp", "input": "x.zarr", "sweep": {"rank": [1, 3], "seed": [0, 1]}}


def rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_a_grid_comes_back_as_one_table_and_later_steps_follow_it(pipeline, tmp_path):
    results = tnd.run(pipeline({"fit": FIT, "score": {"do": "evaluate", "model": "fit", "input": "x.zarr"}}))
    grid = [(1, 0), (1, 1), (3, 0), (3, 1)]
    errors = [tnd.cp(tmp_path / "x.zarr", rank, seed=seed).info.relative_error for rank, seed in grid]
    for step in ("fit", "score"):
        folder = tmp_path / "out" / step
        frame = results[step].to_dict("records")
        for table in (rows(folder / "table.csv"), json.loads((folder / "table.json").read_text()), frame):
            assert [(int(row["rank"]), int(row["seed"])) for row in table] == grid
            assert [float(row["relative_error"]) for row in table] == pytest.approx(errors)
            assert all((folder / row["result"]).exists() for row in table)


def test_a_users_own_table_is_not_replaced(pipeline, tmp_path, refused):
    (tmp_path / "fit").mkdir()
    (tmp_path / "fit/table.csv").write_text("mine")
    assert "table.csv exists" in refused("run", pipeline({"fit": FIT}, output="."), "--overwrite")
    assert (tmp_path / "fit/table.csv").read_text() == "mine"


def test_only_new_points_are_fitted(pipeline):
    tnd.run(path := pipeline({"fit": FIT}))
    results = tnd.run(path, set={"fit.sweep.rank": [3, 2]})
    assert results.ran == ["fit/rank=2,seed=0", "fit/rank=2,seed=1"]
    assert list(results["fit"]["rank"]) == [3, 3, 2, 2]
    assert results["fit/rank=2,seed=1"].info.options["seed"] == 1


def test_each_model_meets_the_data_that_it_was_fitted_to(pipeline):
    halves = [{"time": {"to": 19}}, {"time": {"from": 20}}]
    steps = {
        "half": {"do": "select", "input": "x.zarr", "sweep": {"where": halves}},
        "fit": {"do": "tucker", "input": "half", "sweep": {"rank": [2, [3, 2, 2]]}},
        "score": {"do": "evaluate", "model": "fit", "input": "half"},
    }
    results = tnd.run(pipeline(steps))
    assert list(results["score"]["relative_error"]) == pytest.approx(list(results["fit"]["relative_error"]))
    assert results["fit"]["relative_error"].nunique() == 4
    assert results.summaries["fit"][0]["fitted_rank"] == [2, 2, 2]


def test_text_in_the_table_is_no_formula(pipeline, tmp_path):
    xr.open_zarr(tmp_path / "x.zarr", consolidated=False).rename(x_="=1+1").to_zarr(
        tmp_path / "y.zarr", consolidated=False
    )
    tnd.run(pipeline({"fit": {"do": "svd", "input": "y.zarr", "rank": 1, "sweep": {"variable": ["=1+1"]}}}))
    assert rows(tmp_path / "out/fit/table.csv")[0]["variable"] == "'=1+1"


def test_small_fits_run_side_by_side_as_one_task_each(pipeline, tmp_path, client):
    from distributed import get_task_stream

    with get_task_stream(client) as stream:
        tnd.run(pipeline({"fit": FIT}))
    fits = [task for task in stream.data if "alone" in str(task["key"])]
    assert (len(fits), len({task["worker"] for task in fits})) == (4, 2)
    assert not any("pass" in str(task["key"]) for task in stream.data)
    assert_same_fit(tmp_path / "out/fit/rank=3,seed=1.zarr", tnd.cp(tmp_path / "x.zarr", 3, seed=1), 1e-6)


def test_one_bad_point_costs_the_others_nothing(pipeline, tmp_path, client):
    x = xr.open_zarr(tmp_path / "x.zarr", consolidated=False).load()
    x["x_"][3, 0, 0] = float("inf")
    x.to_netcdf(tmp_path / "bad.nc")
    path = pipeline({"fit": {"do": "cp", "rank": 2, "sweep": {"input": ["bad.nc", "x.zarr"]}}})
    with pytest.raises(tnd.InputError, match=r"step 'fit/input=bad\.nc'.*infinite value at time=3"):
        tnd.run(path)
    assert tnd.load_model(tmp_path / "out/fit/input=x.zarr.zarr").rank == 2


def test_after_a_bad_point_the_table_has_the_present_figures_of_the_others(pipeline, tmp_path):
    for name in "ab":
        np.save(f"{name}.npy", np.eye(4))
    tnd.run(path := pipeline({"fit": {"do": "svd", "rank": 1, "sweep": {"input": ["a.npy", "b.npy"]}}}))
    np.save("a.npy", np.full((4, 4), np.inf))
    np.save("b.npy", 3 * np.eye(4))
    with pytest.raises(tnd.InputError, match="infinite"):
        tnd.run(path)
    (row,) = rows(tmp_path / "out/fit/table.csv")
    assert (row["input"], float(row["norm"])) == ("b.npy", pytest.approx(6))
