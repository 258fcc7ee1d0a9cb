"""Servers that refuse, fail or give no listing, and URLs that are no good."""

import json
import socket
from collections import Counter

import dask
import fsspec
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from fsspec.implementations.local import LocalFileSystem

import tnd
from tests.support.processes import snapshot
from tests.support.web import web_server
from tnd.storage.files.urls import Url

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")
X = xr.DataArray(np.random.default_rng(0).random((8, 6, 5)), {"t": np.arange(8) * 10}, ("t", "y", "x"), "v")
FRAME = pd.DataFrame({"a": list("xyxy"), "b": list("ppqq")})
TENSORS = ["x.nc", "x.npy", "2.zarr", "3.zarr", "3.zarr/v", "store", "own.zarr", "content"]


@pytest.fixture
def files(tmp_path):
    (folder := tmp_path / "files").mkdir()
    X.to_netcdf(folder / "x.nc")
    np.save(folder / "x.npy", X.values)
    (folder / "content").write_bytes((folder / "x.npy").read_bytes())
    for name, version in {"2.zarr": 2, "3.zarr": 3, "store": 3}.items():
        X.chunk(t=4).to_dataset().to_zarr(folder / name, zarr_format=version, consolidated=True)
    tnd.ingest(X, folder / "own.zarr")
    FRAME.to_csv(folder / "t.csv", index=False)
    FRAME.to_parquet(folder / "t.parquet")
    return folder


@pytest.fixture
def web(files):
    with web_server(files) as server:
        yield server


def assert_all_are_read(root):
    for name in TENSORS:
        np.testing.assert_array_equal(tnd.open_tensor(f"{root}/{name}"), X)
    for name in ("t.csv", "t.parquet"):
        (part,) = tnd.open_table(f"{root}/{name}").parts
        assert next(part.read(["a"])).to_pylist() == list(FRAME.a)


@pytest.mark.parametrize("absent", [403, 404])
def test_a_web_server_is_read_whatever_it_says_of_absent_files(web, absent):
    web.absent = absent
    assert_all_are_read(web.url)
    for name in ("none.nc", "none.zarr"):
        with pytest.raises(tnd.InputError, match=f"no access to .*{name}" if absent == 403 else "not exist"):
            tnd.open_tensor(f"{web.url}/{name}")


@pytest.mark.parametrize("name", ["x.nc", "x.npy", "3.zarr"])
def test_transient_errors_are_retried(web, name):
    seen = Counter()
    web.spoil = lambda path: seen.update([path]) or (503 if seen[path] <= 2 else None)
    np.testing.assert_array_equal(tnd.open_tensor(f"{web.url}/{name}"), X)
    assert min(seen.values()) > 2


@pytest.mark.parametrize("status", [400, 401, 403, 410, 503])
@pytest.mark.parametrize(("name", "part"), [("3.zarr", "3.zarr/v/c/1/0/0"), ("x.nc", "x.nc")])
def test_a_part_that_cannot_be_read_is_named(web, name, part, status):
    web.spoil = lambda path: status if path == part else None
    with (
        dask.config.set({"tnd.retry-seconds": 0 if status == 503 else 1e9}),
        pytest.raises(tnd.TndError, match=f"{web.url}/{part}.* {status}"),
    ):
        tnd.open_tensor(f"{web.url}/{name}").compute()


def test_chunks_lost_on_a_web_server_are_not_known_to_be_none(web, files, cli):
    (files / "3.zarr/v/c/1/0/0").unlink()
    assert cli("info", files / "3.zarr")["absent_chunks"] == 1
    assert cli("info", f"{web.url}/3.zarr")["absent_chunks"] == "unknown"
    assert cli("svd", f"{web.url}/2.zarr", "--rank=1", "-o", "m.zarr")["absent_chunks"] == "unknown"
    assert tnd.load_model("m.zarr").info.details["absent_chunks"] == "unknown"


@pytest.mark.parametrize("chunk", ["v/c/0/0/0", "t/c/0"])
def test_a_chunk_of_tnds_own_store_lost_on_a_web_server_is_an_error(web, files, chunk):
    (files / "own.zarr" / chunk).unlink()
    with pytest.raises(tnd.InputError, match=f"{chunk} is missing"):
        tnd.open_tensor(f"{web.url}/own.zarr").compute()


def allow_only_getting(s3, keys, monkeypatch):
    """Any other key gives 403, as an absent one does on AWS."""
    bucket = s3.url.removeprefix("s3://")
    resources = [f"arn:aws:s3:::{key}" for key in keys]
    rule = {"Effect": "Allow", "Principal": {"AWS": ["*"]}, "Action": ["s3:GetObject"], "Resource": resources}
    policy = json.dumps({"Version": "2012-10-17", "Statement": [rule]})
    s3.files.call_s3("put_bucket_policy", Bucket=bucket, Policy=policy)
    monkeypatch.setitem(fsspec.config.conf, "s3", {"anon": True})


def test_s3_that_allows_only_getting_objects(s3, files, monkeypatch, cli, refused):
    s3.files.put(f"{files}/", f"{s3.url}/d", recursive=True)
    keys, root = s3.files.find(s3.url), f"{s3.url}/d"
    allow_only_getting(s3, keys, monkeypatch)
    assert_all_are_read(root)
    assert cli("svd", f"{root}/3.zarr", "--rank=1", "-o", "m.zarr")["absent_chunks"] == "unknown"
    for name in ("none.nc", "none.zarr"):
        assert f"no access to {root}/{name}" in refused("info", f"{root}/{name}")

    allow_only_getting(s3, [key for key in keys if not key.endswith("v/1.0.0")], monkeypatch)
    with pytest.raises(tnd.InputError, match=f"no access to {root}/2.zarr/v/1.0.0"):
        tnd.open_tensor(f"{root}/2.zarr").compute()

    monkeypatch.setitem(fsspec.config.conf, "s3", {"key": "dummy", "secret": "wrong"})
    for name in ("x.nc", "3.zarr"):
        assert "no access to" in refused("info", f"{root}/{name}")


def test_a_consoles_folder_markers_are_no_files(s3, files):
    bucket = s3.url.removeprefix("s3://")
    for folder in ("t/", "t/k=1/", "t/empty/", "c/", "n/", "x.zarr/", "x.zarr/v/", "m.zarr/"):
        s3.files.call_s3("put_object", Bucket=bucket, Key=folder)
    for name, place in {"t.parquet": "t/k=1", "t.csv": "c", "x.nc": "n"}.items():
        s3.files.put_file(str(files / name), f"{s3.url}/{place}/{name}")
    s3.files.put(f"{files}/3.zarr/", f"{s3.url}/x.zarr", recursive=True)
    assert [len(tnd.open_table(f"{s3.url}/{name}").parts) for name in "tc"] == [1, 1]
    for name in ("n", "x.zarr"):
        xr.testing.assert_equal(tnd.open_tensor(f"{s3.url}/{name}").compute(), X)
    for rank in (1, 2):
        tnd.svd(X, rank).save(f"{s3.url}/m.zarr", overwrite=True)
        assert tnd.load_model(f"{s3.url}/m.zarr").rank == rank


def test_a_folder_that_cannot_be_listed_is_not_passed_over(files, monkeypatch):
    def listing(self, path, detail=False, original=LocalFileSystem.ls, **options):
        if path.endswith("v/c/1"):
            raise PermissionError(f"{path} is closed")
        return original(self, path, detail, **options)

    url = Url.parse(f"local://{files}/3.zarr")
    assert set(url.files()) == {
        str(file.relative_to(files / "3.zarr")) for file in snapshot(files / "3.zarr")
    }
    monkeypatch.setattr(LocalFileSystem, "ls", listing)
    with pytest.raises(tnd.InputError, match="v/c/1 is closed"):
        url.files()


@pytest.mark.parametrize("name", ["x.nc", "x.zarr"])
@pytest.mark.parametrize(
    ("root", "message"),
    [
        ("http://[127.0.0.1", "no valid server"),
        ("http://127.0.0.1:port", "no valid server"),
        ("http://127.0.0.1:99999", "no valid server"),
        ("http://", "no valid server"),
        ("s3://", "no valid bucket"),
        ("nothing://here", "Protocol not known"),
        ("zip://a", "cannot use"),
        ("http://mistyped.invalid", "cannot use"),
    ],
)
def test_a_bad_url_is_refused_at_once(root, name, message, refused, monkeypatch):
    def resolve(*arguments, **options):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")  # should a bad bucket ever get as far as botocore
    assert message in refused("info", f"{root}/{name}")


def test_a_bad_bucket_or_profile_is_refused_at_once(s3, refused, monkeypatch):
    assert "Invalid bucket name" in refused("info", "s3://a bucket/x.zarr")
    monkeypatch.setitem(fsspec.config.conf, "s3", {"profile": "nobody"})
    assert "nobody" in refused("info", f"{s3.url}/x.zarr")
