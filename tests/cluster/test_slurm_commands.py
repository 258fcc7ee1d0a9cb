"""What Slurm's commands are never asked."""

import pytest

import tnd
from tnd.cluster import slurm


def test_an_argument_that_no_command_can_take():
    with pytest.raises(tnd.ClusterError, match="cannot run sbatch: embedded null byte"):
        slurm.submit("", ["--comment=a\0b"])
