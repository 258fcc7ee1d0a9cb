"""No part of an input is passed over because it cannot be read."""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import zarr

import tnd


@pytest.fixture
def archive():
    """Two years, each with an array and a table, where any user can reach them."""
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o755)
        for year in ("2020", "2021"):
            (folder := Path(name, "arrays", year)).mkdir(parents=True)
            np.save(folder / "x.npy", np.ones((3, 2)))
            (folder := Path(name, "tables", year)).mkdir(parents=True)
            (folder / "t.csv").write_text("a,b\nx,y\n")
        zarr.create_array(f"{name}/x.zarr", data=np.ones((4, 2)), chunks=(2, 2))
        yield Path(name)


@contextmanager
def forbidden(path):
    user = os.geteuid()
    path.chmod(0)
    os.seteuid(user or 65534)  # root reads anything
    try:
        yield
    finally:
        os.seteuid(user)
        path.chmod(0o755)


@contextmanager
def dangling(path):
    path.rename(path.with_name(".moved"))
    path.symlink_to("gone")
    yield


@pytest.mark.parametrize("spoil", [forbidden, dangling])
@pytest.mark.parametrize(
    ("given", "part"),
    [
        ("arrays/*/x.npy", "arrays/2021"),
        ("arrays/*/*.npy", "arrays/2021"),
        ("arrays/**/*.npy", "arrays/2021"),
        ("arrays/*/x.npy", "arrays/2021/x.npy"),
        ("arrays/2021", "arrays/2021/x.npy"),
        ("tables", "tables/2021"),
        ("tables", "tables/2021/t.csv"),
        ("x.zarr", "x.zarr/c/1"),
        ("x.zarr", "x.zarr/c/1/0"),
    ],
)
def test_the_part_is_named(archive, spoil, given, part):
    def read():
        return tnd.open_table(archive / given) if given == "tables" else tnd.svd(archive / given, 1)

    read()  # which also imports all that it takes
    with spoil(archive / part), pytest.raises(tnd.InputError) as refusal:
        read()
    assert part.removeprefix("x.zarr/") in str(refusal.value) or (
        given == "x.zarr" and "denied" in str(refusal.value)
    )


def test_a_linked_folder_is_read_once(archive):
    (archive / "tables/2021").rename(archive / "elsewhere")
    (archive / "tables/2021").symlink_to(archive / "elsewhere")
    (archive / "tables/first").symlink_to("2020")
    (archive / "tables/2020/up").symlink_to("..")
    (archive / "tables/.#lock").symlink_to("an editor's")
    assert tnd.ingest(archive / "tables", "t.zarr").rows == 2
