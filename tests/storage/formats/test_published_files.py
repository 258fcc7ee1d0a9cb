"""Public files open from the command line as they were published, with their own library's values."""

import netCDF4
import numpy as np
import pytest
import scipy.io

import tnd

FILES = {
    "amino_acids.npy": None,
    "claus.mat": "X",
    "eraint_uvz.nc": "u",
    "spikes.nc": "spikes",
    "fields/alboran.nc": "SST",
    "fields/hgt.nc": "HGT",
    "fields/nemo_1m_*.nc": "tos",
    "fields/ostia_monthly.nc": "surface_temperature",
    "fields/pop.nc": "t",
    "fields/rectilinear_grid_3D.nc": "t",
    "fields/t_in_Celsius_1.nc": "tC",
    "fields/trefht.nc": "TREFHT",
}


def by_library(path, variable):
    if path.suffix == ".npy":
        return np.load(path)
    if path.suffix == ".mat":
        return scipy.io.loadmat(path)[variable]
    with netCDF4.Dataset(path) as file:
        return file[variable][:].astype(float).filled(np.nan)


@pytest.mark.filterwarnings("ignore:WARNING. _FillValue not used", "ignore:invalid value encountered")
@pytest.mark.parametrize(("pattern", "variable"), FILES.items())
def test_values_and_a_fit(public_data, cli, pattern, variable):
    expected = np.concatenate([by_library(path, variable) for path in sorted(public_data.glob(pattern))])
    np.testing.assert_allclose(tnd.open_tensor(public_data / pattern, variable), expected, rtol=1e-6)
    given = [public_data / pattern, *(["--variable", variable] if variable else [])]
    assert tuple(cli("info", *given)["dims"].values()) == expected.shape
    assert cli("svd", *given, "--rank", 1, "--max-iter", 2, "-o", "m.zarr")["relative_error"] < 1
