"""A worker that is killed in training is replaced, and the model is the same."""

import os
import signal

import dask
import numpy as np
import pytest
import xarray as xr
from distributed import Client

import tnd
from tests.support.density import dense_joint, survey
from tests.support.embedding import QUICK, incomplete
from tnd.cluster.local import local_client
from tnd.engine.progress import Progress, reporting_to


class Killer(Progress):
    """Kills a process at a check of the loss, counted from 1."""

    def __init__(self, process, check):
        self.process = process
        self.checks_left = check

    def note(self, text):
        self.checks_left -= 1
        if self.checks_left == 0:
            os.kill(self.process, signal.SIGKILL)


@pytest.fixture(scope="module")
def own_scheduler():
    """Not the cluster of all tests, since its workers get killed."""
    with dask.config.set({"tnd.memory": "2GiB"}), local_client(2, set_as_default=False) as client:
        yield client.scheduler.address


def fit_losing_a_worker(scheduler, check, fit, data, options):
    with Client(scheduler) as client:
        client.wait_for_workers(2)
        victim = min(client.run(os.getpid).values())
        with reporting_to(Killer(victim, check)):
            model = fit(data, train_on="workers", **options)
        assert victim not in client.run(os.getpid).values()
    return model


def test_a_density_model_is_that_of_an_unbroken_run(own_scheduler, small_parts):
    options = {"model": "lps", "rank": 2, "batch_size": 256, "epochs": 10}
    unbroken = tnd.fit_density(survey(3000), **options)
    model = fit_losing_a_worker(own_scheduler, 2, tnd.fit_density, survey(3000), options)
    np.testing.assert_allclose(dense_joint(model), dense_joint(unbroken), atol=1e-5)


def test_an_embedding_is_that_of_an_unbroken_run(own_scheduler):
    options = QUICK | {"epochs": 40, "batch_size": 100}
    unbroken = tnd.fit_embedding(incomplete(), **options)
    model = fit_losing_a_worker(own_scheduler, 1, tnd.fit_embedding, incomplete(), options)
    assert model.info.details["workers"] == 2
    xr.testing.assert_allclose(model.reconstruct(), unbroken.reconstruct(), atol=5e-3)
