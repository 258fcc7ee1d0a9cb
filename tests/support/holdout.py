"""The cells that `select_rank` gives to its fits."""

from unittest import mock

import numpy as np

import tnd
from tnd.evaluation.holdout import Split
from tnd.kernels.boxes import whole


def select_with_training(x, **options):
    """The choice of rank, and the values of `x` with NaN in the held-out cells."""
    with mock.patch.object(Split, "training_of", autospec=True, side_effect=Split.training_of) as spy:
        found = tnd.select_rank(x, **options)
    return found, np.where(spy.call_args.args[0].training[whole(x.shape)], x, np.nan)
