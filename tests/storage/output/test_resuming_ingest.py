"""An ingest that is interrupted goes on where it stopped, but only from the same source."""

import os
import signal
import subprocess
import sys
import uuid
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import pytest

import tnd
from tests.support.processes import ROOT
from tests.support.stores import budget
from tnd.storage.arrays.file_arrays import NpyArray

FRAMES = np.random.default_rng(0).random((16, 256, 256))
OPTIONS = {"chunks": {"file": 1}}


@pytest.fixture
def frames(tmp_path):
    (folder := tmp_path / "frames").mkdir()
    for number, frame in enumerate(FRAMES):
        np.save(folder / f"{number}.npy", frame)
    with budget("12MiB"):  # so that a block is a frame
        yield folder


@contextmanager
def reading(at_tenth=None):
    """The files that are read meanwhile."""
    read, original = [], NpyArray.read_into

    def watched(self, box, out):
        read.append(self.path)
        if len(read) == 10 and at_tenth:
            at_tenth()
        return original(self, box, out)

    with patch.object(NpyArray, "read_into", watched):
        yield read


def interrupt():
    raise KeyboardInterrupt


def interrupted(frames, output, **options):
    with reading(interrupt), pytest.raises(KeyboardInterrupt):
        tnd.ingest(frames, output, **OPTIONS, **options)


KILLED = """
import os, sys
from tests.storage.output.test_resuming_ingest import reading
from tnd.cli import main
with reading(lambda: os.kill(os.getpid(), 9)):
    main(sys.argv[1:])
"""


def test_after_sigkill_only_the_rest_is_read(frames, tmp_path, cli):
    command = ["ingest", frames, "-o", tmp_path / "x.zarr", "--chunks", "file=1", "--memory", "12MiB"]
    assert subprocess.run([sys.executable, "-c", KILLED, *command], cwd=ROOT).returncode == -signal.SIGKILL
    assert not (tmp_path / "x.zarr").exists()
    (kept,) = (tmp_path / "x.zarr.unfinished").iterdir()
    chunks = list(kept.glob("c/*/0/0"))
    chunks[0].write_bytes(b"")
    (chunks[1].parent / "0.0123.partial").write_bytes(b"half a chunk")
    with reading() as read:
        cli(*command)
    assert len(read) == 17 - len(chunks) < 12
    np.testing.assert_array_equal(tnd.open_tensor(tmp_path / "x.zarr"), FRAMES)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["frames", "x.zarr"]
    assert not list(tmp_path.rglob("*partial*"))


@pytest.mark.parametrize("where", ["url", "pipeline", "cluster"])
def test_it_goes_on_anywhere(frames, tmp_path, where, request, caplog):
    output = f"memory://{uuid.uuid4().hex}/x.zarr" if where == "url" else tmp_path / "x.zarr"
    (tmp_path / "p.yaml").write_text(
        "output: .\nsteps:\n  x: {do: ingest, input: frames/*, chunks: {file: 1}}"
    )

    def run():
        return (
            tnd.run(tmp_path / "p.yaml")["x"]
            if where == "pipeline"
            else tnd.ingest(frames, output, **OPTIONS)
        )

    with reading(interrupt), pytest.raises(KeyboardInterrupt):
        run()
    if where == "cluster":
        request.getfixturevalue("client")
    with reading() as read, caplog.at_level("INFO", "tnd"), budget("1GiB" if where == "cluster" else "12MiB"):
        np.testing.assert_array_equal(run(), FRAMES)
    assert len(read) < 10
    assert "of 16 chunks" in caplog.text


def test_a_changed_source_is_read_anew_even_if_its_size_and_time_are_the_same(frames, tmp_path):
    interrupted(frames, tmp_path / "x.zarr")
    before = (frames / "0.npy").stat()
    np.save(frames / "0.npy", -FRAMES[0])
    os.utime(frames / "0.npy", ns=(before.st_atime_ns, before.st_mtime_ns))
    np.testing.assert_array_equal(
        tnd.ingest(frames, tmp_path / "x.zarr", **OPTIONS), [-FRAMES[0], *FRAMES[1:]]
    )
    assert not (tmp_path / "x.zarr.unfinished").exists()


def test_the_same_files_in_another_order_are_another_source(frames, tmp_path):
    files = [frames / f"{number}.npy" for number in range(16)]
    interrupted(files, tmp_path / "x.zarr")
    np.testing.assert_array_equal(tnd.ingest(files[::-1], tmp_path / "x.zarr", **OPTIONS), FRAMES[::-1])


def test_a_source_that_changes_meanwhile_leaves_the_old_output(frames, tmp_path):
    tnd.ingest(np.ones((2, 2)), tmp_path / "x.zarr")
    interrupted(frames, tmp_path / "x.zarr", overwrite=True)
    x = tnd.open_tensor(frames)
    np.save(frames / "0.npy", -FRAMES[0])
    with pytest.raises(tnd.InputError, match=r"0\.npy has changed since it was opened"):
        tnd.ingest(x, tmp_path / "x.zarr", overwrite=True, **OPTIONS)
    with reading((frames / "1.npy").touch), pytest.raises(tnd.InputError, match=r"1\.npy has changed"):
        tnd.ingest(frames, tmp_path / "x.zarr", overwrite=True, **OPTIONS)
    assert tnd.open_tensor(tmp_path / "x.zarr").shape == (2, 2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["frames", "x.zarr"]
