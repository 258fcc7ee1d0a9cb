"""Datasets whose values lie in other files."""

import os
import uuid
from pathlib import Path

import fsspec
import h5py
import hdf5plugin
import numpy as np
import pytest

import tnd
from tnd.storage.arrays.readable import readable_of

VALUES = np.arange(1.0, 25).reshape(4, 6)


def write(path, **items):
    Path(path).parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        for name, item in items.items():
            if isinstance(item, h5py.VirtualLayout):
                file.create_virtual_dataset(name, item)
            else:
                file[name] = item


def virtual(file, name, rows=slice(None)):
    layout = h5py.VirtualLayout(VALUES.shape, VALUES.dtype)
    source = h5py.VirtualSource(file, name, VALUES.shape)
    layout[rows] = source if rows == slice(None) else source[rows]
    return layout


def uploaded():
    folder = f"memory://{uuid.uuid4().hex}"
    for file in Path().rglob("*.h5"):
        fsspec.filesystem("memory").pipe_file(f"{folder}/{file}", file.read_bytes())
    return folder


def files_behind(x):
    return {Path(path).name for path in readable_of(x).paths}


def test_links_lead_through_files_and_groups_also_at_a_url():
    write("raw/c.h5", **{"scan/d": VALUES})
    write("raw/b.h5", group=h5py.ExternalLink("c.h5", "/scan"), alias=h5py.SoftLink("group/d"))
    write("a.h5", d=h5py.ExternalLink("raw/b.h5", "alias"), **{"other/alias": [0, 1]})
    for path in ("a.h5", f"{uploaded()}/a.h5"):
        x = tnd.open_tensor(path)
        np.testing.assert_array_equal(x, VALUES)
        assert files_behind(x) == {"a.h5", "b.h5", "c.h5"}


def test_a_link_may_start_at_the_working_folder(monkeypatch):
    write("raw/b.h5", d=VALUES)
    write("raw/a.h5", d=h5py.ExternalLink("raw/b.h5", "d"))
    with h5py.File("raw/a.h5") as file:
        expected = file["d"][()]
    x = tnd.open_tensor("raw/a.h5", "d")
    monkeypatch.chdir("raw")
    np.testing.assert_array_equal(x, expected)


@pytest.mark.parametrize(
    ("link", "message"),
    [
        (("lost.h5", "d"), "lost.h5, which does not exist"),
        (("b.h5", "e"), "no such dataset"),
        (("a.h5", "d"), "circle"),
    ],
)
def test_a_broken_link(link, message):
    write("b.h5", d=VALUES)
    write("a.h5", d=h5py.ExternalLink(*link))
    with pytest.raises(tnd.InputError, match=message):
        tnd.open_tensor("a.h5")


def test_every_file_behind_a_virtual_dataset_is_known():
    with h5py.File("d.h5", "w") as file:
        file.create_dataset("d", data=VALUES, **hdf5plugin.Zstd())
    write("c.h5", d=virtual("d.h5", "d"))
    write("b.h5", d=h5py.ExternalLink("c.h5", "d"))
    write("a.h5", d=virtual("b.h5", "d"))
    x = tnd.open_tensor("a.h5")
    np.testing.assert_array_equal(x, VALUES)
    assert files_behind(x) == {"a.h5", "b.h5", "c.h5", "d.h5"}


@pytest.mark.parametrize("rows", [slice(None), slice(1, 4)])
@pytest.mark.parametrize(
    ("source", "message"), [({"e": VALUES}, "no such dataset"), ({"d": VALUES[:2]}, "not fit")]
)
def test_a_source_that_lacks_the_values(source, message, rows):
    write("b.h5", **source)
    write("a.h5", d=virtual("b.h5", "d", rows))
    with pytest.raises(tnd.InputError, match=rf"b\.h5, .*{message}"):
        tnd.open_tensor("a.h5")


def test_at_a_url_a_virtual_dataset_stays_within_its_file():
    write("b.h5", d=VALUES)
    write("a.h5", d=-VALUES, outer=virtual("b.h5", "d"), inner=virtual(".", "d"))
    url = f"{uploaded()}/a.h5"
    np.testing.assert_array_equal(tnd.open_tensor(url, "inner"), -VALUES)
    with pytest.raises(tnd.InputError, match="only from a file system"):
        tnd.open_tensor(url, "outer")


def test_numbered_sources():
    for number, row in enumerate(VALUES):
        write(f"row{number}.h5", d=row[None])
    space = h5py.h5s.create_simple((0, 6), (h5py.h5s.UNLIMITED, 6))
    space.select_hyperslab((0, 0), (h5py.h5s.UNLIMITED, 1), (1, 1), (1, 6))
    layout = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    layout.set_virtual(space, b"row%b.h5", b"d", h5py.h5s.create_simple((1, 6)))
    with h5py.File("a.h5", "w") as file:
        h5py.h5d.create(file.id, b"d", h5py.h5t.NATIVE_DOUBLE, space, layout)
    x = tnd.open_tensor("a.h5")
    np.testing.assert_array_equal(x, VALUES)
    assert len(files_behind(x)) == 5


def test_values_in_a_raw_file(tmp_path):
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("d", data=VALUES, external=[(tmp_path / "d.bin", 8, h5py.h5f.UNLIMITED)])
    x = tnd.open_tensor("a.h5")
    np.testing.assert_array_equal(x, VALUES)
    assert files_behind(x) == {"a.h5", "d.bin"}
    os.truncate("d.bin", VALUES.nbytes)
    with pytest.raises(tnd.InputError, match=r"d\.bin, which .* cut short"):
        tnd.open_tensor("a.h5")
