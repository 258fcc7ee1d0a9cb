"""An interrupted fit goes on from its last pass, and ends as an unbroken one does."""

import dask
import numpy as np
import pytest
import zarr

import tnd
from tests.support.processes import LONG, checkpoints, write_tensor, write_yaml
from tnd.engine.tensors import execution


class Passes:
    """Counts the passes over the stored tensor, and interrupts the one after `limit`."""

    def __init__(self, monkeypatch):
        self.count, self.limit, self._execute = 0, None, execution.execute
        monkeypatch.setattr(execution, "execute", self)

    def __call__(self, data, work, schedule):
        if not isinstance(data, np.ndarray):
            if self.count == self.limit:
                raise KeyboardInterrupt
            self.count += 1
        return self._execute(data, work, schedule)

    def interrupt(self, path, limit):
        self.count, self.limit = 0, limit
        with pytest.raises(KeyboardInterrupt):
            tnd.run(path)
        self.count, self.limit = 0, None


@pytest.fixture
def passes(monkeypatch):
    with dask.config.set({"tnd.checkpoint-overhead": "inf"}):
        yield Passes(monkeypatch)


@pytest.fixture
def streamed(tmp_path):
    write_tensor(tmp_path / "x.zarr", (400, 48, 40))

    def write(step):
        steps = {"fit": {**step, "input": "x.zarr"}}
        return write_yaml(tmp_path / "p.yaml", output="out", memory="6MiB", workers=1, steps=steps)

    return write


def assert_same(found, expected, tolerance=0.0):
    np.testing.assert_allclose(found.reconstruct(), expected.reconstruct(), rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    "step",
    [
        LONG,
        {"do": "cp", "rank": 3, "center": "time"},
        {"do": "svd", "rank": 3, "center": True},
        {"do": "tucker", "rank": 3},
        {"do": "tucker", "rank": 3, "method": "hosvd"},
        {"do": "tucker", "rank": 5, "method": "hooi-sweeps", "tol": 0, "max_iter": 5},
        {"do": "tt", "rank": 3},
    ],
    ids=lambda step: step["do"],
)
def test_no_pass_is_read_twice_and_the_result_is_identical(streamed, passes, tmp_path, step):
    path = streamed(step)
    unbroken = tnd.run(path, set={"output": "unbroken"})["fit"]
    total = passes.count
    assert total >= 2
    passes.interrupt(path, total - 1)
    resumed = tnd.run(path)["fit"]
    assert passes.count == 1
    assert_same(resumed, unbroken)
    assert (resumed.info.history, resumed.info.passes) == (unbroken.info.history, unbroken.info.passes)
    assert not checkpoints(tmp_path / "out")


@pytest.mark.parametrize("step", [{"do": "tucker"}, {"do": "cp", "center": "time"}], ids=str)
@pytest.mark.parametrize("missing", ["cells", "block"])
def test_a_fit_with_missing_cells_resumes_too(streamed, passes, tmp_path, step, missing):
    array = zarr.open_array(tmp_path / "x.zarr/x_")
    values = array[:]
    scattered = np.random.default_rng(0).random(values.shape) < 0.2
    values[scattered if missing == "cells" else np.s_[50:200, 10:30, :20]] = np.nan
    array[:] = values
    path = streamed({**step, "rank": 3})
    unbroken = tnd.run(path, set={"output": "unbroken"})["fit"]
    passes.interrupt(path, passes.count - 1)
    resumed = tnd.run(path)["fit"]
    assert passes.count == 2  # the last one, and the look that finds the first missing cell
    assert_same(resumed, unbroken)


@pytest.mark.parametrize("resources", [{"workers": 2}, {"memory": "4MiB"}, {"memory": "1GiB"}])
def test_other_resources_give_the_same_fit(streamed, passes, resources):
    path = streamed(LONG)
    passes.interrupt(path, 7)
    assert_same(tnd.run(path, **resources)["fit"], tnd.run(path, set={"output": "unbroken"})["fit"], 1e-8)


@pytest.mark.parametrize("change", ["data", "option", "damage"])
def test_checkpoints_that_no_longer_hold_are_not_used(streamed, passes, tmp_path, change):
    path = streamed(LONG)
    passes.interrupt(path, 7)
    if change == "data":
        zarr.open_array(tmp_path / "x.zarr/x_")[:20] = 1
    elif change == "option":
        streamed({**LONG, "center": "time"})
    else:
        damaged = sorted(checkpoints(tmp_path / "out"))[3]
        content = damaged.read_bytes()
        damaged.write_bytes(content[:300] + bytes(8) + content[308:])
    assert_same(tnd.run(path)["fit"], tnd.run(path, set={"output": "unbroken"})["fit"])


def space_taken(output):
    return sum(file.stat().st_size for file in checkpoints(output))


def test_a_sweep_takes_the_space_of_its_factors_and_not_of_its_totals(streamed, passes, tmp_path):
    passes.interrupt(streamed(LONG), 4)
    early = space_taken(tmp_path / "out")
    passes.interrupt(streamed(LONG), 16)
    factors = (400 + 48 + 40) * 7 * 8
    assert 8 * factors < space_taken(tmp_path / "out") - early < 8.5 * factors


def test_checkpoints_stay_within_their_space(streamed, passes, tmp_path):
    path = streamed(LONG)
    with dask.config.set({"tnd.checkpoint-space": "250kB"}):
        passes.interrupt(path, 20)
        passes.interrupt(path, 10)
    assert 200_000 < space_taken(tmp_path / "out") < 260_000


def test_passes_that_are_quicker_to_repeat_are_not_saved(streamed, passes, tmp_path):
    with dask.config.set({"tnd.checkpoint-overhead": 1e-6}):
        passes.interrupt(streamed(LONG), 7)
    assert not checkpoints(tmp_path / "out")
