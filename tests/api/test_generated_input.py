"""Generated option values and pipeline files, for every operation: each is done, or refused in a line."""

import json
import shutil
import typing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import tnd
from tests.support.oracles import planted
from tests.support.processes import ROOT
from tnd.api.catalog import OPERATIONS
from tnd.cli import main
from tnd.cli.commands import STEPS_ONLY
from tnd.options.cluster import ClusterOptions
from tnd.pipeline.runner import load

#: Each value that they accept costs a compilation of seconds, so their options are only checked.
TRAINING = ("density", "pmf", "embed")
ON_TABLES = ("density", "score", "sample", "impute")
#: Options that make a run possible, to which the generated ones are added.
NEEDED = {
    **{name: {"rank": 2} for name in ("svd", "tucker", "tt", "cp", "truncate")},
    "select-rank": {"ranks": [1, 2], "starts": 1, "max_iter": 2},
    "generate": {"shape": [3, 4], "rank": 1},
    "sample": {"rows": 3},
    "select": {"where": {"lat": 0}},
}

NUMBERS = st.sampled_from([0, 1, 2, 3, -1, 0.5, 1e-300, 1e300, 10**12, 10**30, float("nan"), float("inf")])
NAMES = st.sampled_from(["time", "lat", "site", "time.month", "age", "coslat", "model.zarr", "1..2", "none"])
SCALARS = NUMBERS | NAMES | st.booleans() | st.none() | st.text("a0=,.*/${} é\n", max_size=3)
VALUES = (
    SCALARS | st.lists(SCALARS, max_size=3) | st.dictionaries(NAMES, SCALARS | st.lists(NUMBERS), max_size=2)
)


def words(annotation):
    """The words that a `Literal` in it allows."""
    inner = typing.get_args(annotation)
    return [word for each in inner for word in ([each] if isinstance(each, str) else words(each))]


def options_of(name):
    fields = {key: field for each in OPERATIONS[name].option_sets for key, field in each.model_fields.items()}
    own = list(OPERATIONS[name].options.model_fields)

    def pair(key):
        known = words(fields[key].annotation)
        return st.tuples(st.just(key), st.sampled_from(known) | VALUES if known else VALUES)

    pairs = st.lists(st.sampled_from([*own * 4, *fields]).flatmap(pair), min_size=1, max_size=2)
    return (pairs if fields else st.just([])).map(lambda chosen: NEEDED.get(name, {}) | dict(chosen))


def typed(value):
    if isinstance(value, dict):
        return ",".join(f"{key}={item}" for key, item in value.items())
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


def inputs_of(name):
    data, model = ("rows.csv", "density.zarr") if name in ON_TABLES else ("x.zarr", "model.zarr")
    if name == "predict":
        data, model = "cells.csv", "embedding.zarr"
    return {key: model if key == "model" else data for key in OPERATIONS[name].inputs}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("generated")
    coords = {"time": pd.date_range("2020", periods=6, freq="20D"), "lat": [0, 30, 60], "site": list("abcd")}
    x = tnd.ingest(xr.DataArray(np.abs(planted((6, 3, 4), 2)), coords), folder / "x.zarr")
    tnd.tucker(x, rank=3).save(folder / "model.zarr")
    density = tnd.load_model(
        shutil.copytree(ROOT / "storage/samples/v1/density.zarr", folder / "density.zarr")
    )
    density.sample(20, seed=0).to_csv(folder / "rows.csv", index=False)
    embedding = tnd.load_model(
        shutil.copytree(ROOT / "storage/samples/v1/embedding.zarr", folder / "embedding.zarr")
    )
    cells = {dim: vectors[dim].values[:2] for dim, vectors in embedding.embeddings.items()}
    pd.DataFrame(cells).to_csv(folder / "cells.csv", index=False)
    return folder


def assert_done_or_refused(arguments, output, capsys):
    code, printed = main([*arguments, "--json"]), capsys.readouterr()
    assert code in (0, 2), printed.err
    if code == 2:
        assert (printed.out, printed.err.splitlines()[-1][:5]) == ("", "tnd: ")
        assert not list(Path().glob(output))
    else:
        assert isinstance(json.loads(printed.out), dict)


@pytest.mark.parametrize("name", [name for name in OPERATIONS if name not in (*TRAINING, *STEPS_ONLY)])
@settings(max_examples=10)
@given(data=st.data())
def test_a_command_with_any_options(name, data, files, monkeypatch, capsys):
    monkeypatch.chdir(files)
    shutil.rmtree("out", ignore_errors=True)
    flags = [f"--{key.replace('_', '-')}={typed(item)}" for key, item in data.draw(options_of(name)).items()]
    output = ["-o", f"out/result{stored.suffix}"] if (stored := OPERATIONS[name].output) else []
    assert_done_or_refused([name, *inputs_of(name).values(), *flags, *output], "out/*", capsys)


@pytest.mark.parametrize("name", OPERATIONS)
@settings(max_examples=10)
@given(data=st.data())
def test_a_step_with_any_options(name, data, files, monkeypatch, capsys):
    monkeypatch.chdir(files)
    shutil.rmtree("out", ignore_errors=True)
    step = data.draw(options_of(name))
    swept = {key: [step.pop(key)] for key in list(step) if data.draw(st.integers(0, 3)) == 3}
    steps = {"a": {"do": name, **inputs_of(name), **step, "sweep": swept}}
    Path("p.yaml").write_text(yaml.safe_dump({"output": "out", "steps": steps}, sort_keys=False))
    assert_done_or_refused(["run", "p.yaml", *["--dry-run"] * (name in TRAINING)], "out/a.*", capsys)


@given(st.dictionaries(st.sampled_from(["memory", "workers"]), VALUES | st.just("1e999GiB"), min_size=1))
def test_any_resources(files, monkeypatch, capsys, resources):
    monkeypatch.chdir(files)
    shutil.rmtree("out", ignore_errors=True)
    flags = [f"--{key}={typed(value)}" for key, value in resources.items()]
    assert_done_or_refused(["svd", "x.zarr", "--rank=1", "-o", "out/m.zarr", *flags], "out/*", capsys)


STEP_NAMES = st.sampled_from(["a", "b", "c"])


@st.composite
def steps(draw):
    name = draw(st.sampled_from(list(OPERATIONS)))
    links = {key: draw(STEP_NAMES | st.just(path) | VALUES) for key, path in inputs_of(name).items()}
    return {"do": name, **NEEDED.get(name, {}), **links}


@settings(max_examples=100)
@given(
    st.dictionaries(STEP_NAMES, steps(), min_size=1),
    st.dictionaries(st.sampled_from(["params", "output", *ClusterOptions.model_fields]), VALUES, max_size=1),
)
def test_steps_that_feed_each_other_in_any_way_are_put_in_order_or_refused(files, steps, keys):
    try:
        tasks = load(files / "p.yaml", yaml.safe_dump({"steps": steps, **keys}).encode(), (), {}).tasks
    except tnd.InputError:
        return
    assert sorted(task.name for task in tasks) == sorted(steps)
    for position, task in enumerate(tasks):
        assert all(source in tasks[:position] for source in task.references.values() if source in tasks)
