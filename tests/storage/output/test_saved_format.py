"""What an earlier tnd saved still loads and means what storage/ says, and damage to it is named."""

import json
import shutil
from functools import reduce
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import tnd
from tests.support.coordinates import DAYS, UNUSUAL
from tests.support.processes import ROOT

SAMPLES = ROOT / "storage/samples/v1"
DENSITIES = [f"density-{kind}" for kind in ("positive", "born", "complex-born", "lps", "complex-lps", "hmm")]
DECOMPOSITIONS = ["svd-scaled", "tucker-whole-dim", "tt-complex", "cp-coordinates"]


def frozen(name):
    """What the model gave before it was saved."""
    return np.load(SAMPLES / "values.npz")[name]


def labelled_tensor():
    x = xr.DataArray(
        np.sin(np.arange(48.0) ** 2).reshape(4, 3, 2, 2) + 2,
        {"time": DAYS.tz_localize("Europe/Berlin"), "lat": [0.0, 30, 60], "arm": ["l", "r"], "run": [1, 2]},
        name="level",
        attrs={"units": "m", "limit": np.inf, "gain": 1 + 2j, "steps": np.arange(2), "raw": b"\0"},
    )
    return x.assign_coords({name: ("time", labels) for name, labels in UNUSUAL.items()}).stack(
        place=["arm", "run"]
    )


def visits():
    return pd.DataFrame(
        {
            "id": ["007", "008", "009", "010"],
            "day": pd.to_datetime(["2020-01-01", "2020-02-01"] * 2),
            "ward": pd.Categorical(["a", "b", "b", "a"]),
            "dose": [0.5, 2.0, np.nan, 0.5],
            "drug": ["x", "x", "rare", "?"],
            "times": [4.0, 3, 1, 2],
        }
    )


@pytest.mark.parametrize("name", DECOMPOSITIONS)
def test_a_decomposition_gives_its_values(name):
    np.testing.assert_allclose(
        tnd.load_model(SAMPLES / f"{name}.zarr").reconstruct(), frozen(name), rtol=1e-6
    )


@pytest.mark.parametrize("name", DECOMPOSITIONS)
def test_a_decomposition_can_be_read_from_the_description_alone(name):
    stored = xr.open_zarr(SAMPLES / f"{name}.zarr").load()
    structure = stored.attrs["tnd"]["structure"]
    parts = [stored[part] for part in structure["parts"]]
    values = xr.dot(*parts, dim=sorted({dim for part in parts for dim in part.dims} - set(structure["dims"])))
    undo = {"mean": np.add, "scale": np.multiply, "weights": lambda values, weights: values / weights**0.5}
    for step in reversed(structure["preprocessing"]):
        values = undo[step["kind"]](values, stored[step["array"]])
    np.testing.assert_allclose(values.transpose(*structure["dims"]), frozen(name), rtol=1e-6)


def test_coordinates_and_attributes_come_back():
    x = labelled_tensor()
    modelled = tnd.load_model(SAMPLES / "cp-coordinates.zarr").reconstruct()
    xr.testing.assert_identical(modelled.copy(data=x.values), x)


@pytest.mark.parametrize("name", DENSITIES)
def test_a_density_model_gives_its_values(name):
    model = tnd.load_model(SAMPLES / f"{name}.zarr")
    np.testing.assert_allclose(model.marginal(model.columns), frozen(name), rtol=1e-10)
    np.testing.assert_allclose(model.nll(visits()), frozen(f"{name}-nll"), rtol=1e-10)
    assert model.categories["drug"].tolist() == ["x", "(other)"]
    assert [dtype.kind for dtype in model.sample(1, seed=0).dtypes] == list("MOfO")


@pytest.mark.parametrize("name", DENSITIES)
def test_a_density_model_can_be_read_from_the_description_alone(name):
    stored = xr.open_zarr(SAMPLES / f"{name}.zarr").load()
    structure = stored.attrs["tnd"]["structure"]
    order = [record["column"] for record in structure["categories"]]
    cores = [stored["cores"].values[stored["column"].values == column] for column in order]

    def mass(row):
        products = np.array([reduce(np.matmul, matrices)[0, 0] for matrices in product(*row)])
        return products.sum() if structure["model"] in ("positive", "hmm") else (abs(products) ** 2).sum()

    masses = xr.DataArray(np.reshape(list(map(mass, product(*cores))), list(map(len, cores))), dims=order)
    np.testing.assert_allclose((masses / masses.sum()).transpose(*structure["columns"]), frozen(name))


def test_an_ingested_tensor_and_table_come_back():
    x = labelled_tensor().reset_index("place").reset_coords(drop=True)
    xr.testing.assert_identical(tnd.open_tensor(SAMPLES / "tensor.zarr").compute(), x)
    model = tnd.load_model(SAMPLES / "density-lps.zarr")
    scores = model.score(SAMPLES / "table.zarr", keep="id").compute()
    pd.testing.assert_frame_equal(scores, model.score(visits(), keep="id"))
    assert model.nll(SAMPLES / "table.zarr") == pytest.approx(frozen("density-lps-nll"))


def diagnoses():
    return pd.DataFrame({"code": ["250.1", "250.10", "250.10", "250.10"], "ward": list("abab")})


def test_labels_that_spell_one_value_stay_apart_in_version_2():
    samples = SAMPLES.with_name("v2")
    model = tnd.load_model(samples / "density-codes.zarr")
    assert model.categories["code"].tolist() == ["250.1", "250.10"]
    np.testing.assert_allclose(model.marginal("code"), [0.25, 0.75], atol=0.05)
    assert model.nll(samples / "table-codes.zarr") == pytest.approx(model.nll(diagnoses()))


@pytest.mark.parametrize(("table", "version"), [(diagnoses(), 2), (diagnoses()[1:], 1)])
def test_a_store_has_the_oldest_version_that_describes_it(table, version):
    tnd.ingest(table, "table.zarr")
    tnd.fit_density(table, model="hmm", rank=1, validation=None, epochs=1).save("model.zarr")
    for store in ("table.zarr", "model.zarr"):
        assert xr.open_zarr(store).attrs["tnd"]["format_version"] == version


def test_a_netcdf_export_has_version_1():
    tnd.svd(np.eye(3), 2).to_netcdf("x.nc")
    assert json.loads(xr.load_dataset("x.nc").attrs["tnd"])["format_version"] == 1


@pytest.mark.parametrize("opener", [tnd.open_tensor, tnd.load_model])
def test_what_is_no_path_is_named_by_its_type(opener):
    with pytest.raises(tnd.InputError, match="path or a URL, and got the type DataFrame"):
        opener(diagnoses())


def edit(file, change):
    described = json.loads(file.read_text())
    change(described)
    file.write_text(json.dumps(described))


def flip(file):
    content = bytearray(file.read_bytes())
    content[-8] ^= 1
    file.write_bytes(content)


def marker(change):
    return lambda store, array: edit(store / "zarr.json", lambda group: change(group["attributes"]["tnd"]))


def chunk(change):
    return lambda store, array: change(next(file for file in array.glob("c/**/*") if file.is_file()))


DAMAGE = {
    "a flipped bit": chunk(flip),
    "a cut chunk": chunk(lambda file: file.write_bytes(file.read_bytes()[:20])),
    "a lost chunk": chunk(Path.unlink),
    "a lost array": lambda store, array: shutil.rmtree(array),
    "a cut description": lambda store, array: (array / "zarr.json").write_text("{"),
    "a cut marker": lambda store, array: (store / "zarr.json").write_text('{"attributes'),
    "no labels": marker(lambda record: record.pop("labels")),
    "no type": marker(lambda record: record.pop("model")),
    "a version in words": marker(lambda record: record.update(format_version="one")),
    "no structure": marker(lambda record: record["structure"].clear()),
    "no info": marker(lambda record: record.pop("info")),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(("name", "array"), [("svd-scaled", "u"), ("density-lps", "cores")])
def test_damage_to_a_model_is_named(name, array, damage, tmp_path, refused):
    store = shutil.copytree(SAMPLES / f"{name}.zarr", tmp_path / "m.zarr")
    DAMAGE[damage](store, store / array)
    with pytest.raises(tnd.InputError, match=r"m\.zarr.* damaged"):
        tnd.load_model(store)
    assert "m.zarr" in refused("info", store)


@pytest.mark.parametrize("name", ["svd-scaled", "density-lps", "tensor", "table"])
def test_a_newer_format_is_refused(name, tmp_path, refused):
    store = shutil.copytree(SAMPLES / f"{name}.zarr", tmp_path / "m.zarr")
    marker(lambda record: record.update(format_version=3, labels=None))(store, None)
    assert "format version 3, and this tnd reads up to 2; upgrade tnd" in refused("info", store)


def test_what_a_later_tnd_adds_to_the_record_is_passed_over(tmp_path):
    store = shutil.copytree(SAMPLES / "svd-scaled.zarr", tmp_path / "m.zarr")
    marker(lambda record: [part.update(new=1) for part in (record, record["info"], record["structure"])])(
        store, None
    )
    np.testing.assert_allclose(tnd.load_model(store).reconstruct(), frozen("svd-scaled"), rtol=1e-6)
