"""A small labelled tensor, and a fit of each kind, for the tests of results and plots."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import tnd
from tests.support.oracles import planted

#: Each would be run or garbled by a spreadsheet, a browser or matplotlib.
SITES = ["=1+1", "$a^^b$", "<script>alert(1)</script>", 'say "a,b"', "@home", "007"]

FITS = {
    "svd": lambda x, **options: tnd.svd(x, 3, rows=x.dims[0], **options),
    "cp": lambda x, **options: tnd.cp(x, 3, **options),
    "tucker": lambda x, **options: tnd.tucker(x, rank=3, **options),
    "tucker with a whole dim": lambda x, **options: tnd.tucker(
        x, rank={x.dims[0]: 3, x.dims[2]: 2}, **options
    ),
    "tt": lambda x, **options: tnd.tt(x, 3, **options),
}


@pytest.fixture(params=FITS)
def fit(request):
    """Each kind of decomposition in turn, as a function of a tensor and options."""
    return FITS[request.param]


@pytest.fixture
def x():
    """Rank 3 with noise, over dates, awkward names and uneven depths."""
    coords = {
        "time": pd.date_range("2020-01-01", periods=12, freq="MS"),
        "site": SITES,
        "depth": ("depth", np.geomspace(1, 500, 8), {"units": "m"}),
        "height": ("site", np.arange(6.0)),
    }
    values = planted((12, 6, 8), 3, 0.1) + 5
    return xr.DataArray(values, coords, ("time", "site", "depth"), "heat", {"units": "K"})
