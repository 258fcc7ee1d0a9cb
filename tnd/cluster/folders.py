"""The folders in which tnd keeps its own files."""

import os
from pathlib import Path


def private_folder(name: str) -> Path:
    """A folder that only its owner can enter. It is in the home folder, which a cluster's nodes share."""
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state").absolute() / "tnd"
    state.mkdir(mode=0o700, parents=True, exist_ok=True)
    (state / name).mkdir(mode=0o700, exist_ok=True)
    return state / name
