"""Labels of each kind that zarr cannot hold as they are. The frozen samples were made from these."""

import numpy as np
import pandas as pd
import xarray as xr

DAYS = pd.date_range("2021-03-27", periods=4)
UNUSUAL = {
    "categorical": pd.CategoricalIndex(list("baab"), list("cba"), ordered=True),
    "interval": pd.interval_range(0.5, 4.5),
    "period": pd.period_range("2020-01", periods=4, freq="M"),
    "duration": pd.to_timedelta(range(4), "h"),
    "distant": np.array(["1500-01-01", "2000-01-01T00:00:01", "NaT", "3000-01-01"], "M8[s]"),
    "calendar": xr.date_range("2000-02-28", periods=4, calendar="360_day", use_cftime=True),
    "bytes": np.array([b"a", b"\xff", b"", b"dd"]),
    "mixed": np.array([1, "1", 2.5, "é"], object),
}
