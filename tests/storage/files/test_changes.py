"""No result mixes two states of an input, and nothing else that happens beside it stops the work."""

import shutil
import threading
import uuid
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import patch

import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

import tnd
from tests.support.oracles import planted
from tests.support.stores import budget
from tnd.engine import progress
from tnd.storage.files import changes

OLD = planted((96, 64, 64), 3, 0.1).astype("f4")
LONG = (np.random.default_rng(0).standard_normal((400_000, 6)) @ planted((6, 16), 6)).astype("f4")


@contextmanager
def meanwhile(action, when="pass 2", memory="3MiB"):
    """Does the action once, as that stage of the work begins."""
    waiting = [action]

    class Acting(progress.ConsoleProgress):
        def begin(self, label, *arguments, **settings):
            super().begin(label, *arguments, **settings)
            if label == when and waiting:
                waiting.pop()()

    with budget(memory), progress.reporting_to(Acting()):
        yield
    assert not waiting


def as_group(values):
    encoding = {"v": {"chunks": (8, 32, 32)}}
    dataset = xr.Dataset({"v": (("t", "y", "x"), values)})
    dataset.to_zarr(
        "x.zarr", mode="a", consolidated=False, encoding=None if Path("x.zarr").exists() else encoding
    )
    return "x.zarr"


def as_many_chunks(values):
    zarr.open_array("x.zarr", mode="a", shape=values.shape, chunks=(8, 16, 16), dtype="f4")[:] = values
    return "x.zarr"


def as_files_behind_links(values):
    for number, half in enumerate(np.split(values, 2)):
        np.save(f"real{number}.npy", half)
        if not Path(f"link{number}.npy").exists():
            Path(f"link{number}.npy").symlink_to(f"real{number}.npy")
    return "link*.npy"


def as_linked_hdf5(values, virtual=False):
    with h5py.File("source.h5", "w") as file:
        file["v"] = values
    if not Path("x.h5").exists():
        with h5py.File("x.h5", "w") as file:
            if virtual:
                layout = h5py.VirtualLayout(values.shape, values.dtype)
                layout[:] = h5py.VirtualSource("source.h5", "v", values.shape)
                file.create_virtual_dataset("v", layout)
            else:
                file["v"] = h5py.ExternalLink("source.h5", "v")
    return tnd.open_tensor("x.h5", "v")


def as_xarrays(values):
    return xr.open_zarr(as_group(values), consolidated=False)["v"]


def as_url(values):
    tnd.ingest(values, url := f"memory://{Path.cwd().name}/x.zarr", overwrite=True, chunks=(8, 32, 32))
    return url


WRITERS = [as_group, as_many_chunks, as_files_behind_links, as_linked_hdf5, as_xarrays, as_url]


@pytest.mark.parametrize("write", [*WRITERS, partial(as_linked_hdf5, virtual=True)])
def test_a_change_between_passes_is_an_error(write):
    source = write(OLD)

    def rewrite():  # as another program would
        (other := threading.Thread(target=write, args=[OLD / 2])).start()
        other.join()

    with meanwhile(rewrite), pytest.raises(tnd.InputError, match="has changed since it was opened"):
        tnd.tucker(source, rank=3)


def test_a_change_in_the_only_pass_is_an_error():
    model = tnd.svd(OLD, 3)
    for measure in (model.relative_error, model.transform):
        x = tnd.open_tensor(as_many_chunks(OLD))
        with (
            meanwhile(Path("x.zarr/c/11/3/3").unlink, "pass 1"),
            pytest.raises(tnd.InputError, match="changed"),
        ):
            measure(x)


def test_other_things_may_change_beside_the_input():
    def unrelated():
        zarr.open_group("x.zarr").create_array("other", data=np.ones(3))
        Path("x.zarr/v/c/0/0/0").chmod(0o444)
        for name in ("notes.txt", "v/.DS_Store", "v/c/._0"):
            Path("x.zarr", name).touch()

    path = as_group(OLD)
    with meanwhile(unrelated):
        model = tnd.tucker(path, rank=3)
    assert model.info.relative_error == pytest.approx(tnd.tucker(OLD, rank=3).info.relative_error, rel=1e-3)
    assert model.info.inputs == (str(Path(path).absolute()),)


def test_a_table_that_changes_is_an_error():
    rows = pd.DataFrame(np.random.default_rng(0).integers(3, size=(200, 3)), columns=list("abc"))
    write = partial(rows.to_csv, "t.csv", index=False)
    write()
    model = tnd.fit_density(table := tnd.open_table("t.csv"), model="hmm", rank=2, epochs=2)
    scores = model.log_prob(table)
    with meanwhile(write, "writing codes"), pytest.raises(tnd.InputError, match=r"t\.csv has changed"):
        tnd.ingest("t.csv", "t.zarr")
    assert [*Path().iterdir()] == [Path("t.csv")]
    for use in (scores.compute, partial(tnd.fit_density, table, model="hmm", rank=2, epochs=2)):
        with pytest.raises(tnd.InputError, match=r"t\.csv has changed"):
            use()


@pytest.mark.parametrize(
    "change", [shutil.rmtree, lambda path: zarr.open_array(path).set_basic_selection(-1, 9)]
)
def test_a_lazy_factor_does_not_outlive_its_input(change):
    zarr.create_array("x.zarr", data=LONG, chunks=(50_000, 16))
    with budget("16MiB"):
        model = tnd.svd("x.zarr", rank=6)
    np.testing.assert_allclose(model.reconstruct()[:9], LONG[:9], atol=1e-3)
    change("x.zarr")
    uses = [model.u.compute, model.reconstruct()[:9].compute, partial(tnd.ingest, model.u, "out")]
    for use in (*uses, *(partial(write, "out") for write in (model.save, model.to_csv, model.to_netcdf))):
        with pytest.raises(tnd.InputError, match=r"x\.zarr has (changed|been removed)"):
            use()
    assert {*Path().iterdir()} <= {Path("x.zarr")}


def test_a_loaded_model_and_its_store():
    tnd.svd(LONG, rank=6).save("m.zarr")
    with budget("16MiB"):
        lazy = tnd.load_model("m.zarr")
    with pytest.raises(tnd.InputError, match="overlaps the input"):
        lazy.save("m.zarr", overwrite=True)
    np.testing.assert_allclose(lazy.reconstruct()[:9], LONG[:9], atol=1e-3)
    (whole := tnd.load_model("m.zarr")).save("m.zarr", overwrite=True)
    np.testing.assert_allclose(whole.reconstruct()[:9], LONG[:9], atol=1e-3)
    with pytest.raises(tnd.InputError, match=r"long factor .*m\.zarr.* has changed"):
        lazy.reconstruct()[:9].compute()


def test_a_large_store_is_listed_neither_for_a_slice_nor_for_each_block(monkeypatch):
    monkeypatch.setattr(changes, "_OVERHEAD", 1e-9)
    zarr.create_array("x.zarr", data=LONG, chunks=(2000, 16))
    with patch.object(changes, "stamp", wraps=changes.stamp) as stamp:

        def listings():
            return sum(call.args[0].name == "x.zarr" for call in stamp.call_args_list)

        x = tnd.open_tensor("x.zarr")
        x[:9].compute()
        assert listings() == 0
        with budget("16MiB"):
            model = tnd.svd(x, rank=6)
        model.u.compute()
        assert listings() == 2
    shutil.rmtree("x.zarr")
    with pytest.raises(tnd.InputError, match="has been removed"):
        model.u[:9].compute()


class Telling(SimpleHTTPRequestHandler):
    """It tells no time, and the ETag that the test chooses."""

    def send_header(self, name, value):
        if name != "Last-Modified":
            super().send_header(name, value)
        elif tag := self.server.tag():
            super().send_header("ETag", tag)

    def log_message(self, *arguments):
        pass


def test_a_web_server_is_believed_only_where_it_can_tell(tmp_path):
    np.save("x.npy", OLD[:4, :4, :4])
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Telling, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}/x.npy"
            for server.tag in (lambda: None, lambda: uuid.uuid4().hex, lambda: "one"):
                stamp = changes.InputStamp([url])
                stamp.check()
            server.tag = lambda: "two"
            with pytest.raises(tnd.InputError, match="has changed"):
                stamp.check()
        finally:
            server.shutdown()


def test_a_lazy_factor_is_checked_on_workers_too(client):
    np.save("x.npy", LONG)
    with budget("16MiB"):
        model = tnd.svd("x.npy", rank=6)
    assert model.u.chunks
    model.save("m.zarr")
    np.testing.assert_allclose(tnd.load_model("m.zarr").reconstruct()[:9], LONG[:9], atol=1e-3)
    np.save("x.npy", -LONG)
    with pytest.raises(tnd.InputError, match=r"x\.npy has changed"):
        model.u.compute()


@pytest.mark.parametrize("name", ["x.npy", "x.csv"])
def test_an_embedding_checks_what_it_opened_by_itself(name):
    np.save("x.npy", OLD[:8, :8, 0])
    xr.DataArray(OLD[:8, :8, 0], name="v").to_dataframe().to_csv("x.csv")
    with meanwhile(Path(name).touch, "training", "1GiB"), pytest.raises(tnd.InputError, match="has changed"):
        tnd.fit_embedding(name, epochs=1, **({"variable": "v"} if name == "x.csv" else {}))


def test_on_s3_a_rewritten_chunk_counts_and_another_variable_does_not(s3):
    xr.Dataset({"v": (("t", "y", "x"), OLD)}).to_zarr(url := f"{s3.url}/x.zarr", consolidated=False)
    x = tnd.open_tensor(url)
    with meanwhile(partial(zarr.create_array, f"{url}/other", data=np.ones(3)), "reading", "1GiB"):
        tnd.tucker(x, rank=3)
    zarr.open_array(f"{url}/v")[0, 0, 0] = 9
    with pytest.raises(tnd.InputError, match=r"x\.zarr/v has changed"):
        tnd.tucker(x, rank=3)
