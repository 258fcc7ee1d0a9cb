"""Far past each stated limit, a file is refused within a cap on memory and on processor time."""

import subprocess
import sys

from tests.support.processes import PATIENCE

FIT = "{do: cp, input: x.zarr, rank: 2}"
ALIASES = "".join(f"  a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(30))
DOUBLING = "".join(f'  p{n + 1}: "${{p{n}}}${{p{n}}}"\n' for n in range(60))
MANY = list(range(1, 1001))


def sweeping(name, source, **grids):
    return f"  {name}: {{do: svd, input: {source}, rank: 1, sweep: {grids}}}\n"


FILES = [
    ("steps: " + "[" * 250_000, "deeper than 20"),
    ("- " * 125_000, "deeper than 20"),
    (f"params:\n  a0: &a0 x\n{ALIASES}", "more than 100,000 values"),
    (f"steps: {{a: {FIT}}}\nparams:\n  p0: x\n{DOUBLING}", "expand to more than 4 MiB"),
    (
        "steps:\n" + "".join(f"  s{n}: {FIT}\n" for n in range(1001)),
        "more steps than a pipeline may have (1000)",
    ),
    ("steps:\n" + sweeping("a", "x.zarr", seed=MANY, max_iter=MANY, rows=MANY), "more than 1000 results"),
    (
        f"steps:\n  b: {{do: evaluate, model: a, input: x.zarr, sweep: {{along: {MANY}}}}}\n"
        + sweeping("a", "x.zarr", seed=MANY),
        "more than 1000 results",
    ),
    (
        f"params: {{many: {MANY}}}\nsteps:\n"
        + "".join(sweeping(f"s{n}", "x.zarr", seed="${many}") for n in range(200)),
        "more than 10,000 results",
    ),
]
CAPPED = """
import resource, sys
import psutil
import tnd.pipeline.runner
from tnd.cli import main

resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**28,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
print(*(main(["run", path]) for path in sys.argv[1:]))
"""


def test_past_each_limit(tmp_path):
    paths = [tmp_path / f"{number}.yaml" for number in range(len(FILES) + 1)]
    for path, (text, _) in zip(paths, FILES, strict=False):
        path.write_text(text)
    with paths[-1].open("wb") as sparse:
        sparse.truncate(2**36)
    done = subprocess.run(
        [sys.executable, "-c", CAPPED, *paths], capture_output=True, text=True, timeout=PATIENCE
    )
    messages = [*(message for _, message in FILES), "256 KiB"]
    for message, line in zip(messages, done.stderr.splitlines(), strict=True):
        assert message in line
    assert done.stdout.split() == ["2"] * len(paths)
