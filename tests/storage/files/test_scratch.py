"""Temporary folders."""

import os
import subprocess
import sys

import dask

from tnd.storage.files.scratch import Scratch


def test_what_a_killed_process_unpacked_is_cleared_by_the_next(tmp_path):
    killed = "import os; from tnd.storage.files.scratch import *; held = Scratch(''); os.kill(os.getpid(), 9)"
    environment = os.environ | {"DASK_TEMPORARY_DIRECTORY": str(tmp_path)}
    with dask.config.set({"temporary-directory": str(tmp_path)}):
        live = Scratch("")
    for _ in range(2):
        subprocess.run([sys.executable, "-c", killed], env=environment)
    assert len(list(tmp_path.iterdir())) == 2  # the live one, and the last one's
    assert (live / "").is_dir()
