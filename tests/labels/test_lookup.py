"""Finding labels along a dim."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from tnd.labels.lookup import locate
from tnd.storage.cells.long_reader import LabelLookup


def in_model(index, labels):
    return locate(index, labels, "id")


def in_table(index, labels):
    return LabelLookup(index, pa.int64(), np.arange(len(index))).locate(pa.array(labels).dictionary_encode())


@pytest.mark.parametrize("find", [in_model, in_table])
def test_threads_share_an_index_that_has_not_been_searched(find):
    labels = np.random.default_rng(0).permutation(200_000)
    with ThreadPoolExecutor(4) as pool:
        for _ in range(20):
            for found in pool.map(find, [pd.Index(labels)] * 4, [labels[-2:]] * 4):
                assert found.tolist() == [199_998, 199_999]
