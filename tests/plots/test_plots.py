import gc
import io
import subprocess
import sys

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from matplotlib.dates import date2num
from scipy.stats import entropy

import tnd
from tests.support.results import SITES
from tnd.kernels.boxes import Aligned


def panel(figure, title):
    (found,) = (axes for axes in figure.axes if axes.get_title().startswith(title))
    return found


def drawn(axes):
    return np.array([line.get_ydata() for line in axes.lines]).T


def test_factors_lie_at_their_coordinates(x):
    model = tnd.cp(x, 3)
    figure = model.plot()
    for dim, factor in model.factors.items():
        np.testing.assert_array_equal(drawn(panel(figure, f"Factor of {dim}")), factor)
    depth = panel(figure, "Factor of depth")
    assert depth.get_xlabel() == "depth (m)"
    np.testing.assert_array_equal(depth.lines[0].get_xdata(), x.depth)
    np.testing.assert_array_equal(
        panel(figure, "Factor of time").lines[0].get_xydata()[:, 0], date2num(x.time)
    )
    np.testing.assert_array_equal(drawn(panel(figure, "Weights"))[:, 0], model.weights)


def test_a_dollar_in_a_label_is_no_formula(fit, x):
    awkward = x.rename(SITES[1]).rename(time="$_^$", site="$^^$").assign_attrs(units="$__$")
    picture = io.StringIO()
    fit(awkward).plot().savefig(picture, format="svg")  # a formula like these would not parse
    assert SITES[1] in picture.getvalue().replace("\\", "")


@pytest.mark.parametrize("shape", [(1, 1), (5, 1, 4), (3, 2, 3, 2, 3)])
@pytest.mark.parametrize("value", [0, 1, 1j])
def test_degenerate_models_are_drawn_without_warnings(shape, value, recwarn):
    gc.collect()
    recwarn.clear()
    data = value * np.random.default_rng(0).random(shape)
    for model in (tnd.svd(data, 1, rows=0), tnd.tt(data, 2)):
        figure = model.plot()
        figure.draw_without_rendering()
        assert len(figure.axes) >= 3
    # A ResourceWarning comes whenever the collector finds what an earlier test left open.
    assert not [each for each in recwarn if each.category is not ResourceWarning]


def test_a_pattern_over_two_dims_is_a_map_with_longitude_across(x):
    field = (
        x.drop_vars(["site", "height"]).rename(site="lon", depth="lat").assign_coords(lon=np.arange(6) * 10)
    )
    model = tnd.svd(field, 3, rows="time")
    axes = panel(model.plot(components=[2]), "Pattern 2")
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("lon", "lat (m)")
    np.testing.assert_array_equal(axes.collections[0].get_array(), model.vh[2].transpose("lat", "lon"))


def test_spectra_are_the_singular_values_of_the_unfoldings(x):
    train, tucker = tnd.tt(x * (1 + 1j * x.roll(site=1)), (3, 3)), tnd.tucker(x, rank=3)
    values = train.reconstruct().values
    expected = [np.linalg.svdvals(values.reshape(rows, -1))[:3] for rows in (12, 72)]
    np.testing.assert_allclose(drawn(panel(train.plot(), "Singular values")).T, expected)
    values = tucker.reconstruct().values
    expected = [np.linalg.svdvals(np.moveaxis(values, m, 0).reshape(x.shape[m], -1))[:3] for m in range(3)]
    np.testing.assert_allclose(drawn(panel(tucker.plot(), "Norms")).T, expected)


@pytest.mark.parametrize("wrap", [np.asarray, lambda values: da.from_array(values, (7001, 1))])
def test_a_long_factor_is_thinned_without_losing_a_spike(wrap):
    model = tnd.cp(tnd.generate(shape=(50_000, 3, 3), rank=2), 2)
    values = np.array(model.parts[1].array)
    values[31_337, 0], values[:500] = 9, np.nan
    model.parts[1] = Aligned(wrap(values), (0,))
    (outline,) = panel(model.plot(), "Factor of dim_0").collections[0].get_paths()
    assert len(outline.vertices) < 2000
    position, height = outline.vertices[outline.vertices[:, 1].argmax()]
    assert (position, height) == (pytest.approx(31_337, abs=100), 9)


@pytest.mark.parametrize("rows", [(6000,), (500, 12)])
def test_lazy_scores_are_computed_once_for_all_components(rows):
    model, computed = tnd.svd(tnd.generate(shape=(*rows, 4), rank=3), 3, rows=list(range(len(rows)))), []
    part = model.parts[1]
    lazy = da.from_array(np.asarray(part.array), -1)
    lazy = lazy.map_blocks(lambda block: computed.append(1) or block, meta=lazy._meta)
    model.parts[1] = Aligned(lazy, part.modes)
    assert panel(model.plot(), "Scores 2").collections
    assert computed == [1]


@pytest.mark.parametrize("components", [0, [3], [-1], [], "all", 1.5])
def test_components_that_are_not_there_are_refused(components, x):
    with pytest.raises(tnd.InputError, match="from 0 to 2"):
        tnd.cp(x, 3).plot(components)


def test_a_density_model_shows_its_marginals_and_dependence():
    rng = np.random.default_rng(0)
    cause = rng.integers(3, size=300)
    table = pd.DataFrame({"a": np.array(SITES)[cause], "b": rng.integers(2, size=300), "c": cause // 2})
    model = tnd.fit_density(table, model="hmm", rank=2, validation=None, epochs=5)
    figure = model.plot()
    figure.draw_without_rendering()
    np.testing.assert_allclose([bar.get_width() for bar in panel(figure, "a").patches], model.marginal("a"))
    joint = model.marginal(["a", "c"]).values
    information = entropy(joint.sum(0)) + entropy(joint.sum(1)) - entropy(joint.ravel())
    assert panel(figure, "Mutual").collections[0].get_array()[0, 2] == pytest.approx(information)
    with pytest.raises(tnd.InputError, match="unknown column 'd'"):
        model.plot(["d"])


def test_fitting_and_showing_figures_load_neither_matplotlib_nor_tensorly():
    program = (
        "import sys, numpy, tnd; from tnd.cli import main; main(['--help']); "
        "numpy.save('x.npy', numpy.eye(3)); main(['cp', 'x.npy', '--rank', '1', '-o', 'm.zarr']); "
        "tnd.load_model('m.zarr')._repr_html_(); print({'matplotlib', 'tensorly'} & set(sys.modules))"
    )
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert printed.stdout.endswith("set()\n")
