"""Times reading a whole tensor in each layout and format, beside the format's own library.

Usage: python -m benchmarks.reading FOLDER [--mebibytes 256] [--s3 URL] [CASE ...]

With --s3, the cases are uploaded under that URL, and read from the plain-HTTP server in AWS_ENDPOINT_URL
through a proxy that delays each request.
"""

import argparse
import asyncio
import multiprocessing
import os
import socket
import statistics
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import fsspec
import h5py
import numpy as np
import tifffile
import xarray as xr
import zarr

import tnd
from tnd.budget import thread_resources
from tnd.engine.passes import Pass, PassSpec, Total
from tnd.engine.tensors.cache import layout_of
from tnd.engine.tensors.execution import execute
from tnd.engine.tensors.schedule import schedule_pass
from tnd.storage.arrays.opened import OpenArray

PACKED = {"dtype": "int16", "scale_factor": np.float32(1e-3), "_FillValue": -32768}
STEPS = {"chunksizes": (4, 512, 512)}


def as_zarr(chunks, convert=np.asarray, **settings):
    return ".zarr", lambda path, x: zarr.create_array(path, data=convert(x), chunks=chunks, **settings)


def as_netcdf(**encoding):
    return ".nc", lambda path, x: xr.DataArray(x, name="x").to_netcdf(path, encoding={"x": encoding})


def as_hdf5(**settings):
    def write(path, x):
        with h5py.File(path, "w") as file:
            file.create_dataset("x", data=x, **settings)

    return ".h5", write


def counts(x):
    return (1000 * np.abs(x)).astype(np.uint16)


def frames(path, x):
    path.mkdir()
    for number, frame in enumerate(counts(x)):
        tifffile.imwrite(path / f"{number:05}.tif", frame)


CASES = {
    "blocks": as_zarr((64, 128, 128)),
    "slices": as_zarr((1, 512, 512)),
    "pencils": as_zarr((1024, 16, 16)),
    "small": as_zarr((16, 32, 32)),
    "shards": as_zarr((16, 32, 32), shards=(128, 256, 256)),
    "uint16": as_zarr((64, 128, 128), counts),
    "fortran": as_zarr((64, 128, 128), zarr_format=2, order="F"),
    "npy-fortran": (".npy", lambda path, x: np.save(path, np.asfortranarray(x))),
    "netcdf": as_netcdf(),
    "netcdf-zlib": as_netcdf(zlib=True, complevel=1, **STEPS),
    "netcdf-packed": as_netcdf(**PACKED, **STEPS),
    "hdf5": as_hdf5(),
    "hdf5-chunks": as_hdf5(chunks=(16, 32, 32)),
    "tiffs": ("", frames),
}


def by_library(path):
    suffix = Path(path).suffix
    if suffix == ".zarr":
        return zarr.open_array(path, mode="r")[...]
    if suffix == ".npy":
        with fsspec.open(path) as file:
            return np.load(file)
    if suffix == "":
        return tifffile.imread(f"{path}/*.tif")
    with fsspec.open(path) as file:
        source = file if "://" in path else path
        if suffix == ".nc":
            return xr.load_dataarray(source, engine="h5netcdf" if "://" in path else "netcdf4").values
        with h5py.File(source) as opened:
            return opened["x"][...]


def by_tnd(path):
    """Open it, and stream every block as a pass does."""
    data, spec = OpenArray.of(tnd.open_tensor(path)).data, PassSpec([Total()])
    schedule = schedule_pass(layout_of(data), spec, data.dtype, thread_resources())
    execute(data, Pass(lambda block: [np.array(block.size)], [], spec), schedule)


def delaying_proxy(listener, server, seconds):
    async def relay(reader, writer, delay):
        with suppress(ConnectionError):
            while content := await reader.read(2**22):
                await asyncio.sleep(delay)
                writer.write(content)
                await writer.drain()
        writer.close()

    async def connect(reader, writer):
        answers, requests = await asyncio.open_connection(server.hostname, server.port, limit=2**22)
        await asyncio.gather(relay(reader, requests, seconds), relay(answers, writer, 0))

    async def serve():
        await (await asyncio.start_server(connect, sock=listener)).serve_forever()

    asyncio.run(serve())


def delay_requests(seconds):
    listener = socket.create_server(("127.0.0.1", 0), backlog=256)
    arguments = listener, urlsplit(os.environ["AWS_ENDPOINT_URL"]), seconds
    multiprocessing.get_context("spawn").Process(target=delaying_proxy, args=arguments, daemon=True).start()
    os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{listener.getsockname()[1]}"


def stored(folder, case, mebibytes, url):
    suffix, write = CASES[case]
    path = folder / f"{case}-{mebibytes}{suffix}"
    if not path.exists():
        write(path, np.random.default_rng(0).standard_normal((mebibytes, 512, 512), np.float32))
    if url is None:
        return str(path)
    files = fsspec.filesystem("s3", endpoint_url=os.environ["AWS_ENDPOINT_URL"])  # not through the proxy
    if not files.exists(f"{url}/{path.name}"):
        files.put(str(path), f"{url}/{path.name}", recursive=True)
    return f"{url}/{path.name}"


def seconds(read, path):
    started = time.perf_counter()
    read(path)
    return time.perf_counter() - started


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--mebibytes", type=int, default=256)
    parser.add_argument("--s3")
    parser.add_argument("--delay", type=float, default=0.05)
    given = parser.parse_intermixed_args()
    given.folder.mkdir(exist_ok=True)
    paths = {case: stored(given.folder, case, given.mebibytes, given.s3) for case in given.cases}
    if given.s3:
        delay_requests(given.delay)
    for case, path in paths.items():
        times = [[seconds(read, path) for read in (by_tnd, by_library)] for _ in range(3)]
        ours, theirs = map(statistics.median, zip(*times, strict=True))
        print(f"{case:14} tnd {ours:6.2f} s   library {theirs:6.2f} s", flush=True)
