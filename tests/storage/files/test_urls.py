"""Inputs, models and pipeline outputs at URLs."""

import os
import pickle
import socket
import uuid

import cloudpickle
import dask
import fsspec
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import tnd
from tests.support.processes import ROOT, assert_same_fit, finished, write_yaml
from tnd.storage.files.urls import Url

X = xr.DataArray(np.random.default_rng(0).random((8, 6, 5)), {"t": np.arange(8) * 10}, ("t", "y", "x"), "v")


@pytest.fixture(params=["memory", "s3"])
def root(request):
    return f"memory://{uuid.uuid4().hex}" if request.param == "memory" else request.getfixturevalue("s3").url


def test_tensors_and_models_round_trip(root, cli, refused):
    xr.testing.assert_identical(tnd.ingest(X, f"{root}/a [b]*.zarr", chunks=(3, 3, 3)).compute(), X)
    cli("cp", f"{root}/a [b]*.zarr", "--rank=2", "-o", f"{root}/m.zarr")
    assert_same_fit(f"{root}/m.zarr", tnd.cp(X, 2), 1e-6)
    assert "exists" in refused("cp", f"{root}/a [b]*.zarr", "--rank=3", "-o", f"{root}/m.zarr")
    assert "overlaps" in refused("ingest", f"{root}/m.zarr", "-o", f"{root}/m.zarr/", "--overwrite")
    assert "does not exist" in refused("info", f"{root}/none.zarr")
    tnd.tucker(X, 3).save(f"{root}/m.zarr", overwrite=True)
    assert cli("info", f"{root}/m.zarr")["model"] == "tucker"
    assert sorted(place.name for place in Url.parse(root).iterdir()) == ["a [b]*.zarr", "m.zarr"]


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("shape", [(9, 8, 7), (3, 300, 200)])
def test_a_npy_file_is_read_in_parts(root, tmp_path, shape, order):
    values = np.asarray(np.random.default_rng(0).random(shape), ">f8", order)
    np.save(tmp_path / "x.npy", values)
    Url.parse(f"{root}/x.npy").write_bytes((tmp_path / "x.npy").read_bytes())
    x = tnd.open_tensor(f"{root}/x.npy")
    for part in (np.s_[:], np.s_[1:3, 2:5, 3:], np.s_[2, :, 1:3]):
        np.testing.assert_array_equal(x[part], values[part])


def test_a_netcdf_file_reads_as_it_does_on_disk(root, tmp_path):
    packing = {"dtype": "int16", "scale_factor": 1e-3, "_FillValue": -99, "chunksizes": (2, 6, 5)}
    X.where(X > 0.1).to_netcdf(tmp_path / "x.nc", encoding={"v": packing})
    Url.parse(f"{root}/x.nc").write_bytes((tmp_path / "x.nc").read_bytes())
    graph = cloudpickle.dumps(tnd.open_tensor(f"{root}/x.nc"))
    assert os.environ.get("AWS_SECRET_ACCESS_KEY", "no secret").encode() not in graph
    xr.testing.assert_identical(pickle.loads(graph).compute(), tnd.open_tensor(tmp_path / "x.nc").compute())


def test_tables_in_and_rows_out(root, tmp_path, monkeypatch, cli):
    monkeypatch.setattr("tnd.storage.tables.text._PART_BYTES", 4000)  # several parts
    survey = ROOT / "pipelines/survey.csv"
    frame = pd.read_csv(survey)
    Url.parse(f"{root}/t.csv").write_bytes(survey.read_bytes())
    for number, half in enumerate((frame[:100], frame[100:])):
        Url.parse(f"{root}/t/half={number}/p.parquet").write_bytes(half.to_parquet(index=False))
    cli("ingest", f"{root}/t.csv", "--keep=id", "--exclude=id", "-o", f"{root}/t.zarr")
    model = tnd.fit_density(f"{root}/t.csv", exclude="id", model="hmm", rank=2, epochs=5)
    model.save(f"{root}/m.zarr")
    for source, output in [
        ("t.csv", "s.csv"),
        ("t", "s.parquet"),
        ("t.zarr", "s.csv"),
        ("t.csv", "s.parquet"),
    ]:
        cli("score", f"{root}/m.zarr", f"{root}/{source}", "-o", f"{root}/{output}", "--overwrite")
        scores = (pd.read_csv if output == "s.csv" else pd.read_parquet)(f"{root}/{output}")
        np.testing.assert_allclose(scores["log_prob"], model.log_prob(frame), rtol=1e-6)
    parts = cloudpickle.dumps(tnd.open_table(f"{root}/t").parts)
    assert os.environ.get("AWS_SECRET_ACCESS_KEY", "no secret").encode() not in parts
    assert [set(next(part.read(["half"])).to_pylist()) for part in pickle.loads(parts)] == [{0}, {1}]


def test_a_pipeline_notices_a_rewritten_chunk(root, tmp_path):
    tnd.ingest(X, f"{root}/x.zarr", chunks={"t": 4})
    steps = {
        "fit": {"do": "svd", "input": f"{root}/x.zarr", "sweep": {"rank": [1, 2]}},
        "score": {"do": "evaluate", "model": "fit", "input": f"{root}/x.zarr"},
    }
    pipeline = write_yaml(tmp_path / "p.yaml", output=f"{root}/out", steps=steps)
    assert [len(tnd.run(pipeline).ran) for _ in range(2)] == [4, 0]
    chunks = Url.parse(f"{root}/x.zarr/v/c")
    (chunks / "0/0/0").write_bytes((chunks / "1/0/0").read_bytes())
    assert len(tnd.run(pipeline).ran) == 4
    assert Url.parse(f"{root}/out/score/table.csv").read_bytes().startswith(b"rank,relative_error")


@pytest.mark.parametrize(
    ("root", "survives"),
    [*(("memory", count) for count in range(7)), ("s3", 1), ("s3", 4)],
    indirect=["root"],
)
def test_a_replacement_cut_short_leaves_a_whole_model(root, monkeypatch, survives):
    old, new, place = tnd.cp(X, 1), tnd.cp(X, 2), f"{root}/m.zarr"
    old.save(place)
    batches, each = iter(range(survives)), Url.each

    def cut_short(url, method, *names):
        if next(batches, None) is None:
            each(url, method, *(part[: len(part) // 2] for part in names))
            raise KeyboardInterrupt
        each(url, method, *names)

    with monkeypatch.context() as patch:
        patch.setattr(Url, "each", cut_short)
        with pytest.raises(KeyboardInterrupt):
            new.save(place, overwrite=True)
    assert_same_fit(place, new)
    old.save(place, overwrite=True)
    assert_same_fit(place, old)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_others_stores_on_s3_and_plain_xarray(s3, zarr_format):
    X.to_dataset().to_zarr(f"{s3.url}/x.zarr", zarr_format=zarr_format, consolidated=False)
    for url in (f"{s3.url}/x.zarr", f"{s3.url}/x.zarr/v"):
        xr.testing.assert_identical(tnd.open_tensor(url).compute(), X)
    (model := tnd.cp(X, 2)).save(f"{s3.url}/m.zarr")
    np.testing.assert_array_equal(xr.open_zarr(f"{s3.url}/m.zarr")["weights"], model.weights)


def test_no_credential_reaches_a_graph(s3, monkeypatch):
    secret = os.environ["AWS_SECRET_ACCESS_KEY"]
    monkeypatch.setitem(fsspec.config.conf, "s3", {"key": os.environ["AWS_ACCESS_KEY_ID"], "secret": secret})
    graph = cloudpickle.dumps(tnd.ingest(X, f"{s3.url}/x.zarr"))
    assert secret.encode() not in graph
    xr.testing.assert_identical(pickle.loads(graph).compute(), X)


def test_permanent_errors_are_named_and_never_taken_for_absent_data(s3, monkeypatch, refused):
    tnd.ingest(X, f"{s3.url}/x.zarr")
    assert f"{s3.url}x does not exist" in refused("ingest", f"{s3.url}/x.zarr", "-o", f"{s3.url}x/y.zarr")
    monkeypatch.setitem(fsspec.config.conf, "s3", {"key": "dummy", "secret": "wrong"})
    assert "no access to" in refused("info", f"{s3.url}/x.zarr")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    with socket.socket() as deaf, dask.config.set({"tnd.retry-seconds": 0.2}):
        deaf.bind(("127.0.0.1", 0))
        settings = {"endpoint_url": f"http://127.0.0.1:{deaf.getsockname()[1]}"}
        monkeypatch.setitem(fsspec.config.conf, "s3", settings)
        with pytest.raises(tnd.TndError, match=r"a request to .* failed"):
            tnd.load_model(f"{s3.url}/x.zarr")


def test_a_jobs_folder_on_s3(s3, tmp_path, monkeypatch):
    monkeypatch.setenv("TND_JOBS", f"{s3.url}/jobs")
    (tmp_path / "p.py").write_text("print('hello')")
    assert "hello" in finished(tnd.submit(tmp_path / "p.py")).logs()
    assert [job.status().state for job in tnd.list_jobs()] == ["done"]
