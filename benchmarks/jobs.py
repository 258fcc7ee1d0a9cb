"""The rows of the benchmark: what tnd is asked, and who it is timed against."""

from dataclasses import dataclass

from benchmarks import peers


@dataclass(frozen=True)
class Job:
    title: str
    data: str
    method: str
    options: dict
    peers: list[peers.Peer]


def _cp(data):
    rivals = [peers.tensorly_cp(16, linesearch) for linesearch in (False, True)]
    return Job("CP 16", data, "cp", {"rank": 16}, rivals)


_STHOSVD = {"method": "sthosvd"}
_BOUND = {"max_error": 1e-3}

JOBS = {
    "cp-planted": _cp("planted"),
    "cp-collinear": _cp("collinear"),
    "cp-pines": _cp("pines"),
    "hooi-planted": Job("HOOI 16³", "planted", "tucker", {"rank": 16}, [peers.tensorly_hooi([16] * 3)]),
    "sthosvd-planted": Job(
        "ST-HOSVD 16³", "planted", "tucker", {"rank": 16, **_STHOSVD}, [peers.pyttb_sthosvd([16] * 3)]
    ),
    "sthosvd-smooth": Job(
        "ST-HOSVD to 1e-3", "smooth", "tucker", _BOUND | _STHOSVD, [peers.pyttb_sthosvd(**_BOUND)]
    ),
    "tt-planted": Job("TT (16, 16)", "planted", "tt", {"rank": 16}, [peers.tensorly_tt([16, 16])]),
    "tt-smooth": Job("TT to 1e-3", "smooth", "tt", _BOUND, [peers.teneva_tt(**_BOUND)]),
    "svd-planted": Job("SVD 16", "planted", "svd", {"rank": 16}, [peers.sklearn_svd(16), peers.dask_svd(16)]),
    "nonnegative-pines": Job(
        "Non-negative CP 16",
        "pines",
        "cp",
        {"rank": 16, "nonnegative": True},
        [peers.tensorly_nonnegative_cp(16)],
    ),
    "masked-pines": Job("Masked CP 16", "pines_hidden", "cp", {"rank": 16}, [peers.tensorly_masked_cp(16)]),
}
