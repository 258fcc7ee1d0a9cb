"""No secret in a URL is saved or shown."""

import logging
import traceback

import dask
import numpy as np
import pytest
import xarray as xr

import tnd
from tests.support.processes import PATIENCE, snapshot, write_tensor, write_yaml
from tests.support.web import web_server
from tnd.cli import main
from tnd.redaction import redacted, without_secrets
from tnd.storage.files.locations import locate

pytestmark = pytest.mark.usefixtures("state_folder")
SECRET = "hunter2"
HOLDERS = [
    f"{protocol}://{login}@127.0.0.1:1/x.zarr"
    for protocol, logins in {
        "http": [
            "{}",
            "me:{}",
            ":{}",
            "a/{}",
            "me:a/{}",
            "me:12/{}",
            "me:{}#a",
            "me:{}?a",
            "me:[{}",
            "me:a@{}",
        ],
        "s3": ["{}", "KEY:{}/a", "KEY:1/{}"],
        "sftp": ["me:{}", "me:a/{}"],
    }.items()
    for login in (login.format(SECRET) for login in logins)
] + [f"HTTP://127.0.0.1:1/x.nc{end}{SECRET}" for end in ("?sig=", "#token=", "?by=a@b&sig=")]


def shown(error):
    """All that a traceback could show, also with the errors that it hides."""
    chain = []
    while error is not None:
        chain += [*traceback.format_exception_only(error), repr(error)]
        error = error.__cause__ or error.__context__
    return "".join(chain)


@pytest.mark.parametrize("url", HOLDERS)
def test_a_url_with_a_secret_is_refused_without_showing_it(url):
    assert SECRET not in redacted(f"cannot read {url!r}, nor {url.replace('//', '/')}")
    with pytest.raises(tnd.InputError, match="cannot hold a password") as caught:
        tnd.open_tensor(url)
    assert SECRET not in shown(caught.value)


@pytest.mark.parametrize(
    "url",
    [
        "https://example.org/npm/data@1.0/x.csv",
        "http://127.0.0.1:8000/me@example.org/x.nc",
        "http://[::1]:8000/x.nc",
        "s3://bucket/me@example.org/#1.nc",
        "s3://arn:aws:s3:us-west-2:123456789012:accesspoint/name/x.zarr",
        "s3://tenant:bucket/x.zarr",
        "abfs://container@account.example.org/x.zarr",
        "sftp://me@host:22/x.nc",
        "/data/what?/me:you@home",
    ],
)
def test_an_ordinary_location_stays_as_it_is(url):
    assert without_secrets(url) == redacted(url) == str(locate(url)) == url


@pytest.mark.parametrize("status", [302, 400, 403, 404, 503])
@pytest.mark.parametrize("name", ["x.npy", "x.zarr"])
def test_a_signed_redirect_is_never_shown(tmp_path, caplog, name, status):
    def redirect(path):
        is_final = SECRET in path and status != 302
        return status if is_final else (302, {"Location": f"/{SECRET}/x?signature={SECRET}"})

    caplog.set_level(logging.INFO)
    with web_server(tmp_path) as web, dask.config.set({"tnd.retry-seconds": 0.4}):
        web.spoil = redirect
        with pytest.raises(tnd.TndError, match=name) as caught:
            tnd.open_tensor(f"{web.url}/{name}")
    assert SECRET not in shown(caught.value) + caplog.text


def test_the_source_of_a_users_own_array_is_saved_without_its_secret(tmp_path):
    x = xr.DataArray(np.random.default_rng(0).random((4, 3)))
    x.encoding["source"] = f"memory://{SECRET}@place/x.nc?signature={SECRET}"
    tnd.svd(x, 1).save("m.zarr")
    assert list(tnd.load_model("m.zarr").info.inputs) == ["memory://place/x.nc"]
    assert not any(SECRET.encode() in content for content in snapshot(tmp_path).values())


@pytest.mark.parametrize(
    "words",
    [
        "svd URL --rank=1 -o m.zarr",
        "svd x.zarr --rank=1 -o URL",
        "svd x.zarr --rank=URL -o m.zarr",
        "svd x.zarr --rank=1 -o m.zarr --cluster URL",
        f"svd x.zarr --rank=1 -o m.zarr --cluster me:{SECRET}@127.0.0.1:1",
        "info x.zarr URL",
        "run URL",
        "run p.yaml",
        "run p.yaml --set URL",
        "submit p.yaml --set source=x.zarr",
        "submit p.py --set source=URL",
        "submit p.py --cluster URL",
    ],
)
def test_no_command_keeps_or_shows_a_secret(tmp_path, state_folder, capsys, words):
    url = f"http://{SECRET}@127.0.0.1:1/x.zarr"
    write_tensor(tmp_path / "x.zarr", (20, 4, 3))
    steps = {"fit": {"do": "svd", "input": "${source}", "rank": 1}}
    write_yaml(tmp_path / "p.yaml", params={"source": url}, steps=steps)
    (tmp_path / "p.py").touch()
    assert main(words.replace("URL", url).split()) == 2
    assert SECRET not in "".join(capsys.readouterr())
    assert not snapshot(state_folder)


def test_a_jobs_error_and_traceback_hold_no_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("SOURCE", f"https://{SECRET}@example.org/x?signature={SECRET}")
    (tmp_path / "p.py").write_text("import os\nraise OSError(os.environ['SOURCE'])")
    job = tnd.submit(tmp_path / "p.py")
    assert "https://example.org/x" in job.wait(PATIENCE, check=False).error
    assert not any(SECRET.encode() in content for content in snapshot(job.folder).values())
