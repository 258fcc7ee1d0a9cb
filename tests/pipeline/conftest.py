import pytest

from tests.support.processes import write_tensor, write_yaml


@pytest.fixture
def pipeline(tmp_path):
    """Writes a pipeline with these steps beside a small tensor, x.zarr. Its output is the folder `out`."""
    write_tensor(tmp_path / "x.zarr", (40, 6, 5))

    def write(steps, **keys):
        return write_yaml(tmp_path / "p.yaml", **{"output": "out", **keys}, steps=steps)

    return write
