"""Published figures, through the command line on a two-worker cluster."""

import numpy as np
import pytest
from tensorly.datasets import load_indian_pines

import tnd
from tests.support.oracles import model_error


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("known")
    np.save(folder / "tutorial.npy", np.random.RandomState(0).rand(210).reshape(5, 6, 7))
    tnd.ingest(np.asarray(load_indian_pines().tensor), folder / "pines.zarr", chunks=(37, 37, 200))
    return folder


@pytest.fixture
def fit(cli, scheduler, tmp_path):
    def run(path, command, *options, variable=None):
        options += ("--variable", variable) if variable else ()
        printed = cli(command, path, "-o", tmp_path / "model.zarr", "--cluster", scheduler, *options)
        error = model_error(tnd.open_tensor(path, variable), tnd.load_model(tmp_path / "model.zarr"))
        assert printed["relative_error"] == pytest.approx(error, rel=1e-6)
        return printed

    return run


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("tutorial.npy", "tucker --rank 4,5,6 --method hosvd", 0.2132026),
        ("tutorial.npy", "tucker --rank 4,5,6", 0.2096359),
        ("tutorial.npy", "tt --rank 2,3", 0.3884010),
        ("pines.zarr", "tucker --rank 20,20,10", 0.057066),
        ("pines.zarr", "tt --rank 20,10", 0.052650),
    ],
)
def test_known_error(fit, files, name, arguments, expected):
    assert fit(files / name, *arguments.split())["relative_error"] == pytest.approx(expected, rel=1e-3)


def test_cp_of_the_tutorial_tensor(fit, files):
    assert fit(files / "tutorial.npy", "cp", "--rank", 5)["relative_error"] <= 0.31


def test_cp_of_indian_pines(fit, files):
    assert fit(files / "pines.zarr", "cp", "--rank", 16)["relative_error"] <= 0.06543


def test_svd_of_indian_pines(fit, files):
    printed = fit(files / "pines.zarr", "svd", "--rank", 10, "--rows", "dim_0,dim_1")
    assert printed["relative_error"] == pytest.approx(0.025750, rel=1e-3)
    assert printed["singular_values"][0] == pytest.approx(6292455.6, abs=0.1)


def test_amino_acids(fit, public_data):
    printed = fit(public_data / "amino_acids.npy", "cp", "--rank", 3)
    assert printed["relative_error"] == pytest.approx(0.02505, rel=1e-3)


def test_era_interim(fit, public_data):
    printed = fit(public_data / "eraint_uvz.nc", "tucker", "--rank", "2,3,20,20", variable="u")
    assert printed["relative_error"] == pytest.approx(0.037833, rel=1e-3)
