"""The code in the manual runs, and what an earlier tnd saved still loads."""

import re
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import tnd

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize(
    ("page", "model", "rank"), [("README.md", "small", (5, 5, 5)), ("docs/decompositions.md", "model", 4)]
)
def test_the_examples_run(page, model, rank, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)), names)
    assert names[model].rank == rank


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("[ds]*/*.md"))], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def sample_tensor():
    """Rank 2 around a monthly mean, with one place that is never observed."""
    time, y, x = np.ogrid[:24, 1:5, 1:4]
    values = (
        10
        + time % 12
        + np.where(time < 12, 1, -1) * (np.cos(time % 12) * y * x + np.sin(time % 12) / y / x**2)
    )
    values[:, 1, 1] = np.nan
    coords = {"time": xr.date_range("2000", periods=24, freq="MS"), "site": list("abc")}
    return xr.DataArray(values, coords, ("time", "y", "site"), "level", {"units": "m"})


@pytest.mark.parametrize("kind", ["svd", "tucker", "tt", "cp"])
def test_the_frozen_samples_load(kind):
    model = tnd.load_model(ROOT / f"storage/samples/v1/{kind}.zarr")
    assert model.kind == kind
    xr.testing.assert_allclose(model.reconstruct().compute(), sample_tensor(), atol=1e-6)
    assert model.reconstruct().attrs == {"units": "m"}
