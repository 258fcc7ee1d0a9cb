"""A small smooth field for the tests of embeddings, and a fit of it that they share."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import tnd

#: One small network for most tests, so that it is compiled once.
QUICK = {"rank": 4, "hidden": (24, 24), "epochs": 300}


def rms(errors):
    return float(np.sqrt(np.nanmean(np.square(errors))))


def field():
    """Smooth in each index's hidden place, with the indices shuffled."""
    rng = np.random.default_rng(0)
    day, site = rng.permutation(30), rng.permutation(24)
    coords = {
        "day": pd.date_range("2020-01-01", periods=30),
        "site": [f"s{number}" for number in range(24)],
        "true_day": ("day", day),
        "true_site": ("site", site),
    }
    values = 5 + np.sin(day[:, None] / 8 + site / 6) + day[:, None] / 30 - site / 24
    return xr.DataArray(values, coords, ("day", "site"), "level", {"units": "m"})


def incomplete():
    """With 30% of the cells missing, and the site s3 never observed."""
    x = field().where(np.random.default_rng(1).random((30, 24)) < 0.7)
    return x.where(x.site != "s3")


def long_form(x):
    return x.reset_coords(drop=True).to_dataframe().reset_index()


@pytest.fixture(scope="session")
def embedding():
    """A well-trained embedding of `incomplete()`."""
    return tnd.fit_embedding(incomplete(), **QUICK | {"epochs": 1000})
