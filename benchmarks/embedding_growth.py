"""How the time and memory of each use of an embedding grow when its longest dim is ten times as long.

python -m benchmarks.embedding_growth [INDICES ...]      default: 10000 100000 1000000

The tensor is INDICES x 1000 x 100, with four observed cells an index. The fit is one epoch of the default
network. Times are CPU seconds on one core, and memory is the peak that the use adds.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow as pa

import tnd
from benchmarks.density_scale import peak_kib
from benchmarks.embedding_scale import DIMS, planted_parts


def uses(indices: int, folder: Path, show: bool) -> None:
    table = pa.concat_tables(planted_parts((indices, 1000, 100), 4 * indices)).to_pandas()
    model = None
    work = {
        "fit": lambda: tnd.fit_embedding(table, variable="value", dim_names=DIMS, epochs=1, batch_size=1024),
        "predict": lambda: model.predict(table),
        "ordering": lambda: model.ordering("user"),
        "clusters": lambda: model.clusters("user", 10),
        "neighbours of 10": lambda: model.neighbours("user", of=table["user"][:10]),
        "plot": lambda: model.plot().savefig(folder / "plot.png"),
        "report": lambda: tnd.report(model, folder / "report.html", overwrite=True),
        "neighbours of all": lambda: model.neighbours("user"),
    }
    for name, use in work.items():
        if name != "fit":
            model = tnd.load_model(folder / "model.zarr")  # so that nothing is left from the use before
        Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
        before, started = peak_kib("self"), time.process_time()
        result = use()
        seconds, added = time.process_time() - started, peak_kib("self") - before
        if name == "fit":
            result.save(folder / "model.zarr", overwrite=True)
        if show:
            print(f"{indices:>9,} {name:18} {seconds:6.2f} s {added >> 10:5} MiB", flush=True)


if __name__ == "__main__":
    sizes = sys.argv[1:] or ["10000", "100000", "1000000"]
    if len(sizes) > 1:
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
        for size in sizes:
            subprocess.run([sys.executable, "-m", __spec__.name, size], check=True)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            uses(50, Path(scratch), show=False)  # imports are no part of the growth
            uses(int(sizes[0]), Path(scratch), show=True)
