"""One epoch over 500 million observed cells (8 GB) of a 10^6 x 10^5 x 10^3 tensor, on two small workers.

python -m benchmarks.embedding_scale FOLDER [--cells N] [--hidden WIDTH ...]

It writes the cells to FOLDER as Parquet (2 GB) unless they are there, and fits them on two worker processes
with 1.5 GiB each. The temporary folder needs 8 GB for the shuffled cells.
"""

import argparse
import os
from pathlib import Path

import dask
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import tnd
from benchmarks.density_scale import peak_kib, timed
from tnd.cluster.connect import local_client

DIMS, SHAPE = ("user", "item", "day"), (10**6, 10**5, 10**3)
NOISE = 0.3
_PART = 10**6


def planted_parts(shape: tuple[int, int, int], cells: int):
    """Cells in C order, as a sparse tensor is dumped. Each index has one hidden number; values have noise."""
    rng, parts = np.random.default_rng(0), -(-cells // _PART)
    a, b, c = (rng.standard_normal(size, np.float32) for size in shape)
    plane = shape[1] * shape[2]
    for part in range(parts):
        low, high = (shape[0] * edge // parts * plane for edge in (part, part + 1))
        i, j, k = np.unravel_index(np.sort(rng.integers(low, high, cells // parts)), shape)
        values = np.tanh(a[i] + b[j]) * c[k] + a[i] / 2 + NOISE * rng.standard_normal(len(i), np.float32)
        labels = {"user": i.astype("i4"), "item": j.astype("i4"), "day": k.astype("i4")}
        yield pa.table(labels | {"value": np.round(values * 4) / 4})


def write_cells(path: Path, cells: int) -> None:
    parts = planted_parts(SHAPE, cells)
    deltas = dict.fromkeys(["user", "item"], "DELTA_BINARY_PACKED")
    first = next(parts)
    with pq.ParquetWriter(
        path, first.schema, use_dictionary=["day", "value"], column_encoding=deltas, compression="zstd"
    ) as file:
        file.write_table(first)
        for part in parts:
            file.write_table(part)


def main(folder: Path, cells: int, hidden: list[int]) -> None:
    if not (path := folder / f"cells-{cells}.parquet").exists():
        folder.mkdir(parents=True, exist_ok=True)
        with timed("write"):
            write_cells(path, cells)
    with dask.config.set({"tnd.memory": "3GiB"}), local_client(2) as client, tnd.show_progress():
        before = client.run(os.getpid)
        limits = {worker["memory_limit"] for worker in client.scheduler_info()["workers"].values()}
        print(
            tnd.fit_embedding(
                path, variable="value", dim_names=DIMS, hidden=hidden, epochs=1, validation=0.001
            )
        )
        after = client.run(os.getpid)
        print(
            f"worker limit {max(limits) / 2**20:.0f} MiB, peak {max(map(peak_kib, after.values())) >> 10} MiB"
        )
        print(f"{len({*after.values()} - {*before.values()})} restarts")
    print(f"driver peak {peak_kib(os.getpid()) >> 10} MiB; the noise is {np.hypot(NOISE, 48**-0.5 / 2):.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cells", type=int, default=500_000_000)
    parser.add_argument("--hidden", type=int, nargs="+", default=[32, 32])
    parsed = parser.parse_args()
    main(parsed.folder, parsed.cells, parsed.hidden)
