import re

import numpy as np
import pytest

import tnd

X = tnd.generate(shape=(6, 5, 4), dims=("time", "lat", "lon"), rank=2).assign_coords(lat=np.arange(5))


@pytest.mark.parametrize(
    ("fit", "theirs", "value"),
    [
        (tnd.svd, "dim", "time"),
        (tnd.svd, "n_modes", 2),
        (tnd.svd, "standardize", "time"),
        (tnd.svd, "use_coslat", "coslat"),
        (tnd.tucker, "modes", [0, 1]),
        (tnd.tt, "random_state", 1),
        (tnd.cp, "n_iter_max", 9),
        (tnd.cp, "l2_reg", 0.1),
        (tnd.cp, "nn_modes", [0]),
    ],
)
def test_another_librarys_option_points_to_one_that_works(fit, theirs, value):
    with pytest.raises(tnd.InputError, match="in tnd that is") as refusal:
        fit(X, rank=2, **{theirs: value})
    ours = re.findall(r"'(\w+)'", str(refusal.value))[1]
    assert fit(X, **{"rank": 2, ours: value}).shape == X.shape


def test_a_mask_points_to_nan():
    with pytest.raises(tnd.InputError, match=r"NaN: x\.where\(mask\)"):
        tnd.cp(X, 2, mask=X > 0)
