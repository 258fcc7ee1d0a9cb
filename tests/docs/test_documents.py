"""The code in the manual runs, and what an earlier tnd saved still loads."""

import re
import runpy
import shlex
import sys
import types
from pathlib import Path

import click
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import tnd
from tests.support.oracles import planted
from tests.support.processes import ROOT, write_yaml
from tnd.api import catalog, loading
from tnd.cli import commands, main
from tnd.pipeline.runner import load

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("storage/*.md")])
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def blocks(page, language):
    found = re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.DOTALL | re.MULTILINE)
    return [code for marked, code in found if marked == language]


def run_python(page, names):
    exec("\n".join(blocks(page, "python")), names)
    return names


def commands_in(page):
    lines = "".join([*blocks(page, "sh"), *blocks(page, "")]).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("tnd ")]


def write_archive():
    """Three months of a wave on a mean, with a little noise."""
    time = pd.date_range("2020-01", "2020-03-31")
    x = 280 + planted((len(time), 8, 9), 2, 0.01)
    x = xr.DataArray(x, {"time": time, "lat": np.arange(8) * 10.0}, ("time", "lat", "lon"), "t2m")
    Path("archive").mkdir()
    for month, part in x.groupby("time.month"):
        part.to_netcdf(f"archive/{month}.nc")
    return x


@pytest.mark.parametrize(
    ("page", "model", "rank"), [("README.md", "small", (5, 5, 5)), ("docs/decompositions.md", "model", 4)]
)
def test_the_examples_run(page, model, rank):
    assert run_python(page, {})[model].rank == rank


def test_the_density_example_runs():
    Path("pipelines").symlink_to(ROOT / "pipelines")
    names = run_python("docs/density.md", {})
    assert tnd.load_model("survey.zarr").nll(names["t"]) == pytest.approx(names["d"].nll(names["t"]))


def test_the_input_examples_run():
    x = write_archive()
    run_python("docs/data.md", {"tnd": tnd})
    np.testing.assert_array_equal(tnd.open_tensor("t2m.zarr"), x)


def test_the_examples_of_tensors_from_tables_run():
    page = "docs/tensors-from-tables.md"
    Path("lake.csv").write_text(next(block for block in blocks(page, "") if block.startswith("day,")))
    assert run_python(page, {"tnd": tnd})["x"].dims == ("day", "site", "depth")


def test_the_pipeline_example_runs():
    write_archive().rename("sst").to_zarr("sst-2021.zarr", consolidated=False)
    Path("sst.yaml").write_text(blocks("docs/pipelines.md", "yaml")[0].replace("local", "threads"))
    results = run_python("docs/pipelines.md", {"tnd": tnd})["results"]
    assert results["fit/rank=8"].shape == (91, 3, 9)


def test_the_three_first_jobs():
    x, rng = write_archive(), np.random.default_rng(0)
    np.save("spectra.npy", planted((12, 11, 10), 3, 0.05))
    age = rng.integers(3, size=600)
    town = np.array(["Zürich", "Bern", "Genève"])[age]
    town[7], town[20:30] = ["Bern", "Genève", "Zürich"][age[7]], "?"  # only one row breaks the rule
    rows = pd.DataFrame({"id": range(600), "age": age, "town": town, "amount": rng.random(600)})
    Path("visits.csv").write_text("Visits\n\n" + rows.to_csv(sep=";", decimal=",", index=False), "cp1252")

    for arguments in commands_in("docs/first-jobs.md"):
        assert main(arguments) == 0
    names = run_python("docs/first-jobs.md", {})
    for day in (names["day"], xr.load_dataarray("day.nc")):
        np.testing.assert_allclose(day, x.sel(time="2020-03-05"), atol=0.1)
    assert names["choice"].suggested == 3
    for unlikely in (names["unlikely"], pd.read_csv("unlikely.csv")):
        assert (len(unlikely), int(unlikely["id"].iloc[0])) == (10, 7)


def test_the_calls_for_users_of_other_libraries():
    x = xr.DataArray(np.abs(planted((6, 5, 4), 2)), dims=("time", "lat", "lon"))
    calls = re.findall(r"`(tnd\.\w+\(x.*?)` \|", (ROOT / "docs/other-libraries.md").read_text("utf-8"))
    results = [eval(call, {"tnd": tnd, "x": x, "seen": x > 0.05}) for call in calls]
    assert [getattr(result, "rank", None) for result in results] == [
        *(3, 3, 3, (2, 3, 4), (2, 3, 4), (2, 3, 4), (2, 3, 4), (2, 3), None, 3)
    ]


def test_a_decomposition_added_by_the_recipe_works_everywhere(monkeypatch, cli):
    module = types.ModuleType("tnd.decomposition.margins")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    run_python("docs/architecture.md", vars(module))
    monkeypatch.setitem(catalog.OPERATIONS, "margins", module.MARGINS)
    monkeypatch.setitem(loading._MODEL_TYPES, "margins", f"{module.__name__}:MarginsModel")
    x = np.random.default_rng(0).poisson(9, (6, 5, 4)).astype(float)
    expected = np.einsum("i,j,k->ijk", x.sum((1, 2)), x.sum((0, 2)), x.sum((0, 1))) / x.sum() ** 2
    error = np.linalg.norm(x - expected) / np.linalg.norm(x)
    np.save("x.npy", x)

    np.testing.assert_allclose(module.fit_margins(x).reconstruct(), expected)
    assert cli("margins", "x.npy", "--floor", 0.01, "-o", "m.zarr")["relative_error"] == pytest.approx(error)
    assert cli("margins", "x.npy", "--dry-run")["route"] == "margins"
    assert tnd.load_model("m.zarr").transform(x).shape == (6, 1)
    x[1:3, 2:4, 2:] = np.nan
    np.save("incomplete.npy", x)
    steps = {
        "fit": {"do": "margins", "input": "incomplete.npy"},
        "filled": {"do": "impute", "model": "fit", "input": "incomplete.npy"},
        "factors": {"do": "export", "model": "fit"},
    }
    filled = tnd.run(write_yaml(Path("p.yaml"), steps=steps))["filled"]
    assert float(filled[1, 2, 3]) == pytest.approx(expected[1, 2, 3], rel=0.2)


@each_page
def test_commands_and_pipelines_in_the_manual_are_valid(page):
    for name, *arguments in commands_in(page):
        commands.tnd.get_command(click.Context(commands.tnd), name).make_context(name, arguments)
    for text in blocks(page, "yaml"):
        assert load(Path("p.yaml").absolute(), text.encode(), (), {}).tasks


def test_the_reference_is_up_to_date():
    generator = runpy.run_path(str(ROOT / "docs/make_reference.py"))
    is_current = generator["PAGE"].read_text("utf-8") == generator["page"]()
    assert is_current, "run `make reference`"
    source = "".join(path.read_text("utf-8") for path in (ROOT / "tnd").rglob("*.py"))
    settings = set(re.findall(r'config\.get\("(tnd\.[\w-]+)"', source)) | set(
        re.findall(r'"(TND_\w+)"', source)
    )
    assert [name for name in settings if f"`{name}" not in generator["SETTINGS"]] == []


@each_page
def test_links_lead_somewhere(page):
    for path, section in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if section:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert section in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def sample_tensor():
    """Rank 2 around a monthly mean, with one place that is never observed."""
    time, y, x = np.ogrid[:24, 1:5, 1:4]
    values = (
        10
        + time % 12
        + np.where(time < 12, 1, -1) * (np.cos(time % 12) * y * x + np.sin(time % 12) / y / x**2)
    )
    values[:, 1, 1] = np.nan
    coords = {"time": xr.date_range("2000", periods=24, freq="MS"), "site": list("abc")}
    return xr.DataArray(values, coords, ("time", "y", "site"), "level", {"units": "m"})


@pytest.mark.parametrize("kind", ["svd", "tucker", "tt", "cp"])
def test_the_frozen_samples_load(kind):
    model = tnd.load_model(ROOT / f"storage/samples/v1/{kind}.zarr")
    assert model.kind == kind
    xr.testing.assert_allclose(model.reconstruct().compute(), sample_tensor(), atol=1e-6)
    assert model.reconstruct().attrs == {"units": "m"}
