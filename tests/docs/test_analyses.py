"""Runs the worked analyses in docs/, and checks what their text says against what they planted."""

import re
from pathlib import Path

import numpy as np
import xarray as xr

from tests.support.processes import ROOT

DOCS = ROOT / "docs"


def run(name):
    text, names = (DOCS / name).read_text("utf-8"), {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), names)
    for picture in re.findall(r"\(pictures/(.*?)\)", text):
        assert Path(picture).exists()
        assert (DOCS / "pictures" / picture).exists()
    return text, names


def test_eofs(cli):
    text, names = run("eofs.md")
    eofs, x, land = names["eofs"], names["x"].compute(), names["land"]
    anomalies = (x.groupby("time.month") - x.groupby("time.month").mean()) * np.cos(np.deg2rad(x.lat)) ** 0.5
    values = np.linalg.svdvals(anomalies.values[:, ~land.values])
    shares = values**2 / (values**2).sum()
    np.testing.assert_allclose(eofs.explained_variance_ratio[:3], shares[:3], rtol=1e-6)
    for pattern, planted in zip(eofs.vh, names["planted"], strict=False):
        assert abs(xr.corr(pattern, planted)) > 0.9
    with xr.open_dataarray("smooth.nc") as smooth:
        assert (smooth.isnull() == land).all()
        assert 0.09 < float((smooth - x).std()) < 0.1
    command = re.search(r"^tnd (svd .*)", text, re.MULTILINE)[1].split()
    np.testing.assert_allclose(cli(*command)["singular_values"], eofs.s)
    assert all(f"{share:.1%}" in text for share in shares[:4])


def test_spectra():
    _, names = run("spectra.md")
    choice, model = names["choice"], names["model"]
    assert choice.suggested == 3
    assert choice.table.core_consistency[3] > 95
    assert choice.table.agreement[3] > 0.99 > choice.table.agreement[4]
    assert "held out error" in choice._repr_html_()
    for dim, planted in {"sample": "amounts", "emission": "emitted", "excitation": "absorbed"}.items():
        assert model.factors[dim].min() >= 0
        assert xr.corr(model.factors[dim], names[planted], dim).max("component").min() > 0.999
